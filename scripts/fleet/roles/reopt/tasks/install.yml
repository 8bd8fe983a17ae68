---
- name: Check the request
  ansible.builtin.assert:
    that: ([reopt_here, reopt_package] | path_join) is file
    fail_msg: Set reopt_package to the .deb, the rpm or the static binary that `cargo xtask dist` built
    quiet: true

- name: Install a package
  when: reopt_kind in ['.deb', '.rpm']
  block:
    - name: Remove a static binary and its unit, which would hide the package's
      ansible.builtin.file:
        path: "{{ item }}"
        state: absent
      loop: [/usr/local/bin/reopt, /etc/systemd/system/reopt-agent.service]
      register: reopt_static

    - name: Copy the package
      ansible.builtin.copy:
        src: "{{ [reopt_here, reopt_package] | path_join }}"
        dest: /var/cache/reopt{{ reopt_kind }}
        mode: "0644"
      register: reopt_copied

    # Unlike apt, dpkg also installs an older version, or another build of the same one.
    - name: Install the Debian package
      when: reopt_kind == '.deb'
      ansible.builtin.command: >-
        dpkg --force-confold {{ '' if reopt_copied.changed else '--skip-same-version' }} --install /var/cache/reopt.deb
      environment: "{{ reopt_environment }}"
      register: reopt_deb
      changed_when: "'Setting up' in reopt_deb.stdout"
      until: "'lock' not in reopt_deb.stderr"
      retries: 30
      delay: 10

    - name: Install the rpm  # noqa command-instead-of-module
      when: reopt_kind == '.rpm'
      ansible.builtin.command: >-
        rpm --upgrade --oldpackage {{ '--replacepkgs --replacefiles' if reopt_copied.changed else '' }}
        /var/cache/reopt.rpm
      environment: "{{ reopt_environment }}"
      register: reopt_rpm
      changed_when: reopt_rpm.rc == 0
      failed_when: reopt_rpm.rc != 0 and 'is already installed' not in reopt_rpm.stderr

- name: Install the static binary
  when: reopt_kind not in ['.deb', '.rpm']
  block:
    - name: Copy the binary
      ansible.builtin.copy:
        src: "{{ [reopt_here, reopt_package] | path_join }}"
        dest: /usr/local/bin/reopt
        mode: "0755"
      register: reopt_binary

    - name: Add a configuration that matches nothing, unless there is one
      ansible.builtin.copy:
        src: "{{ reopt_packaging }}/agent.toml"
        dest: /etc/reopt/
        mode: "0644"
        directory_mode: "0755"
        force: false

    - name: Look for systemd
      ansible.builtin.stat:
        path: /run/systemd/system
      register: reopt_systemd

    - name: Add the unit
      ansible.builtin.copy:
        content: >-
          {{ lookup('ansible.builtin.file', reopt_packaging ~ '/reopt-agent.service', rstrip=false)
          | replace('/usr/bin/reopt', '/usr/local/bin/reopt') }}
        dest: /etc/systemd/system/reopt-agent.service
        mode: "0644"
      when: reopt_systemd.stat.exists

- name: Check the host, and start the agent
  ansible.builtin.script: >-
    agent.sh {{ 'restart' if reopt_static.changed or reopt_binary.changed
    else 'upgraded' if reopt_deb.changed or reopt_rpm.changed else 'start' }}
  environment: "{{ reopt_environment }}"
  register: reopt_agent
  changed_when: "'started' in reopt_agent.stdout"
