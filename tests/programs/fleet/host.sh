#!/bin/bash
# The first process of a test host, in packaging/sandbox.sh. Prepares sshd, then answers each line of input with the
# output of that command.
set -eu

cp -R openssh-server/usr/. /usr/
mkdir /run/sshd
getent passwd sshd >/dev/null || echo 'sshd:x:999:65534::/run/sshd:/usr/sbin/nologin' >>/etc/passwd
sed -i 's/^root:[^:]*:/root:*:/' /etc/shadow
chmod 600 key
cat >sshd_config <<END
HostKey $PWD/key
AuthorizedKeysFile $PWD/key.pub
PasswordAuthentication no
StrictModes no
SetEnv REOPT_TUNING=$PWD/short.toml
Subsystem sftp internal-sftp
END
ip link set lo up
# Indexing the manual after an install takes seconds.
rm -f /var/lib/man-db/auto-update

# Returns once the program runs.
serve() {
    services=$((services + 1))
    sleep infinity | "$@" >"output-$services" &
    until [ -s "output-$services" ]; do sleep 0.01; done
}

services=0
echo ready
set +e
while read -r command; do
    eval "$command" >answer 2>&1 </dev/null
    echo "= $(tr '\n' ' ' <answer)"
done
