---
# ansible-playbook -i INVENTORY rollout.yml -e reopt_config=FILE
- name: Reach the hosts
  ansible.builtin.import_playbook: reach.yml

- name: Roll out a configuration to a canary, and then in batches
  hosts: reopt_reachable
  gather_facts: false
  become: true
  order: sorted
  serial:
    - "{{ reopt_canaries | default(1) }}"
    - "{{ reopt_batch | default('25%') }}"
  tasks:
    # any_errors_fatal would also cut short the failed host's batch, and leave its changes unwatched.
    - name: Start no batch after a host has failed or gone down
      ansible.builtin.meta: end_play
      when: ansible_play_hosts | length < ansible_play_hosts_all | length

    - name: Roll out
      ansible.builtin.import_role:
        name: reopt
        tasks_from: rollout
