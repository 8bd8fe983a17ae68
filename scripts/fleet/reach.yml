---
# The start of every playbook here. A host that is down is named and left out, so it can never be the canary.
- name: Find the hosts that answer
  hosts: "{{ reopt_hosts | default('all') }}"
  gather_facts: false
  tasks:
    - name: Connect
      ansible.builtin.raw: "true"
      changed_when: false

    - name: Note who answered
      ansible.builtin.group_by:
        key: reopt_reachable
      changed_when: false

    - name: Note who did not
      ansible.builtin.set_fact:
        reopt_unreachable: "{{ ansible_play_hosts_all | difference(ansible_play_hosts) | sort }}"

    - name: Name the unreachable hosts  # noqa run-once[task]
      ansible.builtin.debug:
        msg: "Going on without: {{ reopt_unreachable | join(', ') }}"
      run_once: true
      when: reopt_unreachable | length > 0
