# The files are packaged as build-rpm.sh has laid them out.
%global __os_install_post %{nil}
%global _build_id_links none

Name: reopt
Version: %{reopt_version}
Release: 1
Summary: Speeds up running programs, with no source, rebuild or restart
License: (MIT OR Apache-2.0) AND LGPL-2.1-or-later
AutoReqProv: no

%description
reopt attaches to a running x86-64 process, counts its branches, and moves its
hot code into a cache that is laid out for the way it really runs. Leaving puts
the program's own code back. It needs Linux 5.14 or later.

The package includes an agent for whole services, which it does not start.

%install
cp -a %{reopt_files}/. %{buildroot}

%preun
# Stopping the agent restores every process that it optimized.
if [ "$1" = 0 ] && [ -d /run/systemd/system ]; then
    systemctl disable --now reopt-agent.service || true
fi

%postun
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    [ "$1" = 0 ] || systemctl try-restart reopt-agent.service || true
fi

%files
/usr/bin/reopt
%dir /etc/reopt
%config(noreplace) /etc/reopt/agent.toml
/usr/lib/systemd/system/reopt-agent.service
/usr/share/reopt
%doc /usr/share/doc/reopt
/usr/share/man/man1/reopt*
/usr/share/bash-completion/completions/reopt
/usr/share/fish/vendor_completions.d/reopt.fish
/usr/share/zsh/site-functions/_reopt
