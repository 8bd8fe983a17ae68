#!/bin/bash
# Usage: sandbox.sh check.sh STATIC DEB RPM IMAGE -- ./check.sh STATIC DEB RPM IMAGE
# Has the static binary, each installed package and the image's program optimize Debian's SQLite.
set -Eeuo pipefail
trap 'echo "check.sh: line $LINENO failed: $BASH_COMMAND" >&2' ERR

query='with recursive n(i) as (select 1 union all select i + 1 from n where i < 1000) select sum(i) from n;'

await_answers() {
    local wanted=$(($(wc -l <answers) + 100))
    while [ "$(wc -l <answers)" -lt "$wanted" ]; do
        kill -0 "$1"
        sleep 0.05
    done
}

main_job() {
    local reopt=$1 pid
    "$reopt" doctor
    : >answers
    sqlite3 < <(yes "$query" || true) >answers &
    pid=$!
    await_answers $pid
    "$reopt" attach -p $pid --keep --metric-command "echo 1" --wait --max-pause 2s --max-overhead 100%
    await_answers $pid
    "$reopt" status -p $pid | grep kept
    # A loaded machine can keep a pause from starting in time.
    for _ in {1..10}; do "$reopt" detach -p $pid >detached && break; done
    grep Restored detached
    await_answers $pid
    kill $pid
    wait $pid || true
    [ "$(head -n -1 answers | sort -u)" = 500500 ]
}

echo "== The static binary"
mkdir bare
cp "$1" bare/reopt
chroot bare /reopt --version
main_job "./$1"

echo "== The .deb"
dpkg --no-triggers --force-unsafe-io '--path-include=*' --install "$2"
main_job reopt
reopt agent --check
man -l /usr/share/man/man1/reopt-attach.1.gz | grep -e --keep >/dev/null
man -w reopt
# shellcheck source=/dev/null
source /usr/share/bash-completion/completions/reopt
COMP_WORDS=(reopt att) COMP_CWORD=1
set +u
_reopt reopt att reopt
[ "${COMPREPLY[*]}" = attach ]
dpkg --no-triggers --purge reopt
[ ! -e /usr/bin/reopt ]
[ ! -e /etc/reopt ]

echo "== The rpm"
# This machine's shell is not in rpm's database.
rpm --install --nodeps "$3"
main_job reopt
reopt agent --check
man -w reopt
rpm --verify --nodeps reopt
rpm --erase reopt
[ ! -e /usr/bin/reopt ]
[ ! -e /etc/reopt ]

echo "== The image"
mkdir image
tar -C image -xf "$4"
umoci unpack --image "image:$(umoci list --layout image)" bundle
grep -F '"/usr/bin/reopt"' bundle/config.json
main_job bundle/rootfs/usr/bin/reopt
