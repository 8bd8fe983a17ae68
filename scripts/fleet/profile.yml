---
# ansible-playbook -i INVENTORY profile.yml -e reopt_name=postgres
- name: Reach the hosts
  ansible.builtin.import_playbook: reach.yml

- name: Profile a service on all hosts at once
  hosts: reopt_reachable
  gather_facts: false
  become: true
  tasks:
    - name: Profile
      ansible.builtin.import_role:
        name: reopt
        tasks_from: profile
