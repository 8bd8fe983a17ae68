---
- name: Check the request
  ansible.builtin.assert:
    that: ([reopt_here, reopt_config] | path_join) is file
    fail_msg: Set reopt_config to the agent's new configuration
    quiet: true

- name: Check that the host is healthy beforehand
  ansible.builtin.script:
    cmd: "{{ reopt_gate }} before {{ '--resume' if reopt_resume | bool else '' }}"
    executable: "{{ reopt_python }}"
  register: reopt_before
  changed_when: false

- name: Read the running configuration
  ansible.builtin.slurp:
    src: /etc/reopt/agent.toml
  register: reopt_previous

- name: Change the host, and change it back if that goes badly
  environment: "{{ reopt_environment }}"
  block:
    - name: Install the configuration
      ansible.builtin.copy:
        src: "{{ [reopt_here, reopt_config] | path_join }}"
        dest: /etc/reopt/agent.toml
        mode: "0644"
        validate: reopt agent --check --config %s
      register: reopt_installed

    - name: Reload the agent
      ansible.builtin.script: agent.sh reload
      changed_when: reopt_installed is changed

    - name: Release the kill switch
      ansible.builtin.file:
        path: "{{ reopt_kill_switch }}"
        state: absent
      register: reopt_released
      when: reopt_resume | bool

    - name: Watch health and speed-up
      ansible.builtin.script:
        cmd: >-
          {{ reopt_gate }} after --before {{ reopt_before.stdout_lines[-1] | quote }}
          --soak {{ reopt_soak_seconds | float }} --min-speedup {{ reopt_min_speedup | float }}
        executable: "{{ reopt_python }}"
      register: reopt_after
      changed_when: false

    - name: Report
      ansible.builtin.debug:
        msg: "{{ reopt_after.stdout | trim }}"

  rescue:
    - name: Set the kill switch again
      ansible.builtin.copy:
        content: ""
        dest: "{{ reopt_kill_switch }}"
        mode: "0644"
      when: reopt_released | default({}) is changed

    - name: Put the previous configuration back
      ansible.builtin.copy:
        content: "{{ reopt_previous.content | b64decode }}"
        dest: /etc/reopt/agent.toml
        mode: "0644"

    - name: Reload the agent again
      ansible.builtin.script: agent.sh reload
      changed_when: true

    - name: Stop the rollout
      ansible.builtin.fail:
        msg: >-
          Stopped at {{ inventory_hostname }}, which has its previous configuration again:
          {{ (ansible_failed_result.stdout | default('') or ansible_failed_result.stderr | default('')
          or ansible_failed_result.msg) | trim }}
