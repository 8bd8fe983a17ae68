---
# ansible-playbook -i INVENTORY rollback.yml
- name: Reach the hosts
  ansible.builtin.import_playbook: reach.yml

- name: Put every process on all hosts back on its own code
  hosts: reopt_reachable
  gather_facts: false
  become: true
  tasks:
    - name: Roll back
      ansible.builtin.import_role:
        name: reopt
        tasks_from: rollback
