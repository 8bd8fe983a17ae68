---
# ansible-playbook -i INVENTORY install.yml -e reopt_package=FILE
- name: Reach the hosts
  ansible.builtin.import_playbook: reach.yml

- name: Install reopt and start its agent
  hosts: reopt_reachable
  gather_facts: false
  become: true
  tasks:
    - name: Install
      ansible.builtin.import_role:
        name: reopt
        tasks_from: install
