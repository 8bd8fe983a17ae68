# shellcheck shell=dash
# Makes systemd the guest's first process, with the tests as a service.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

# Nothing that the host has enabled may start, and its packages' triggers may not run. These changes vanish with the guest.
rm -rf /etc/systemd/system/* /etc/systemd/user/* /lib/systemd/system/*.wants /lib/systemd/user/*.wants \
    /lib/systemd/*-generators /etc/systemd/*-generators /etc/fstab /.dockerenv
mount -t tmpfs -o mode=755 none /var/lib/dpkg
mkdir /var/lib/dpkg/info /var/lib/dpkg/updates
: >/var/lib/dpkg/status
rm -rf /usr/bin/reopt /usr/local/bin/reopt /etc/reopt /var/lib/reopt /lib/systemd/system/reopt-agent.service /root/.rpmdb
tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id

# Emulation on a busy machine is slow.
mkdir -p /etc/systemd/system.conf.d
printf '[Manager]\nDefaultTimeoutStartSec=600\n' >/etc/systemd/system.conf.d/patience.conf
cat >/etc/systemd/system/tests.service <<UNIT
[Unit]
Wants=systemd-journald.service dbus.socket systemd-logind.service
After=systemd-journald.service dbus.socket systemd-logind.service
FailureAction=poweroff-immediate

[Service]
ExecStart=/.vm/busybox sh /.vm/init tests
UNIT
exec /lib/systemd/systemd --unit=tests.service
