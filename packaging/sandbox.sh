#!/bin/sh
# Usage: sandbox.sh FILE... -- COMMAND...
# For checks and tests. Runs COMMAND on a throwaway copy of this machine's files, in a folder that has a copy of each
# FILE. The checkout, the home folder and /tmp are empty there, and no other process is in sight.
set -eu

if [ "$1" != --inside ] || [ $$ != 1 ]; then
    exec unshare --mount --pid --fork --mount-proc --kill-child "$0" --inside "$@"
fi
shift
checkout=$(dirname "$(dirname "$(realpath "$0")")")
# The files can lie anywhere, so they are copied before anything but /run is covered.
mount -t tmpfs -o mode=755 none /run
mkdir /run/sandbox
while [ "$1" != -- ]; do
    cp -R "$1" /run/sandbox/
    shift
done
shift
cd /run/sandbox
mount -t tmpfs none "$checkout"
for folder in etc lib usr var; do
    if [ -L "/$folder" ]; then continue; fi
    mkdir -p "/run/layers/$folder/upper" "/run/layers/$folder/work"
    mount -t overlay -o "lowerdir=/$folder,upperdir=/run/layers/$folder/upper,workdir=/run/layers/$folder/work" \
        none "/$folder"
done
mount -t tmpfs -o mode=700 none /root
mount -t tmpfs none /tmp
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root TMPDIR=/tmp
# This machine may have reopt installed.
if [ -e /var/lib/dpkg/info/reopt.list ]; then
    dpkg --purge reopt >&2
fi
rm -rf /usr/local/bin/reopt /etc/reopt /var/lib/reopt
exec "$@"
