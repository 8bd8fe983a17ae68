---
- name: Set the kill switch
  ansible.builtin.copy:
    content: ""
    dest: "{{ reopt_kill_switch }}"
    mode: "0644"
    force: false

# An agent that starts takes over from the journals of one that died.
- name: Make sure that the agent runs
  ansible.builtin.script: agent.sh ensure
  environment: "{{ reopt_environment }}"
  register: reopt_agent
  changed_when: "'started' in reopt_agent.stdout"

- name: Wait until every process runs its own code
  ansible.builtin.script:
    cmd: "{{ reopt_gate }} restored"
    executable: "{{ reopt_python }}"
  changed_when: false
