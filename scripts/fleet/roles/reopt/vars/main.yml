---
# A relative path on the command line starts from where the command was typed, not from the playbook.
reopt_here: "{{ lookup('ansible.builtin.env', 'PWD') }}"
reopt_packaging: "{{ role_path }}/../../../../packaging"
reopt_kind: "{{ reopt_package | splitext | last }}"
reopt_python: "{{ ansible_python_interpreter | default('python3') }}"
# sudo's own PATH may lack /usr/local/bin.
reopt_environment:
  PATH: /usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
  LC_ALL: C
reopt_gate: >-
  gate.py --url {{ reopt_metrics_url | quote }} --timeout {{ reopt_timeout_seconds | float }}
  --health {{ reopt_health_command | string | quote }}
