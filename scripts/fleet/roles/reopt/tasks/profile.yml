---
- name: Check the request
  ansible.builtin.assert:
    that: (reopt_name | length > 0) != (reopt_unit | length > 0)
    fail_msg: Set either reopt_name to the processes' name, or reopt_unit to their systemd unit
    quiet: true

- name: Record the busiest processes
  ansible.builtin.script:
    cmd: >-
      record.py --name={{ reopt_name | quote }} --unit={{ reopt_unit | quote }}
      --seconds {{ reopt_seconds | float }} --processes {{ reopt_processes | int }}
      --max-pause {{ reopt_max_pause | quote }}
    executable: "{{ reopt_python }}"
  environment: "{{ reopt_environment }}"
  register: reopt_recording
  changed_when: false

- name: Fetch the profiles, and leave nothing behind
  vars:
    reopt_archive: "{{ reopt_recording.stdout_lines[-1] }}"
  block:
    - name: Fetch the profiles
      ansible.builtin.fetch:
        src: "{{ reopt_archive }}"
        dest: "{{ [reopt_here, reopt_output, 'hosts', inventory_hostname ~ '.tar.gz'] | path_join }}"
        flat: true

  always:
    - name: Remove them from the host
      ansible.builtin.file:
        path: "{{ reopt_archive }}"
        state: absent
      changed_when: false

- name: Merge by build ID  # noqa run-once[task]
  ansible.builtin.command:
    argv: >-
      {{ [ansible_playbook_python, role_path ~ '/files/merge.py', '--reopt', reopt_local_program,
      '--output', reopt_output, '--unreachable', reopt_unreachable | join(','),
      '--failed', ansible_play_hosts_all | difference(ansible_play_hosts) | join(','), '--'] + ansible_play_hosts }}
    chdir: "{{ reopt_here }}"
  delegate_to: localhost
  become: false
  run_once: true
  register: reopt_merged
  changed_when: true

- name: Report  # noqa run-once[task]
  ansible.builtin.debug:
    msg: "{{ reopt_merged.stdout_lines }}"
  run_once: true
