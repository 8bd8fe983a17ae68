#!/bin/bash
# Usage: run.sh SERVICE STATIC SECILC
# Checks that a denial by SELinux is named and leaves the service as it was. It is for the VM of `cargo xtask dist --vm`,
# booted with `security=selinux`.
set -Eeuo pipefail
[ -d /.vm ] || { echo "run.sh changes the machine, so it runs only in the VM" >&2 && exit 2; }
trap 'echo "run.sh: line $LINENO failed: $BASH_COMMAND; reopt said: ${said-}" >&2' ERR

here=$(dirname "$(realpath "$0")")
service=$1 static=$2 secilc=$3

allow_only() {
    echo "(allow strict self (process ($1)))" >/run/rights.cil
    "$secilc" --output /run/policy --filecontext /dev/null "$here/policy.cil" /run/rights.cil
    # The kernel takes a policy in one write.
    dd if=/run/policy of=/sys/fs/selinux/load bs=1M status=none
    echo 1 >/sys/fs/selinux/enforce
}

attach() { "$static" attach -p "$shop" --keep --max-pause 2s --max-overhead 100% --metric-command nproc 2>&1; }
code_is() { [ "$("$here/../systemd-check/code-state.sh" "$shop")" = "$1" ]; }

mount -t selinuxfs selinuxfs /sys/fs/selinux
mkfifo /run/shop-input
"$service" <>/run/shop-input >/dev/null &
shop=$!

allow_only execmem
said=$(trap - ERR && attach) && false
grep 'reopt is confined by SELinux, as anyone:working:strict' <<<"$said"

allow_only ptrace
said=$(trap - ERR && attach) && false
grep 'denies new executable memory; it is confined by SELinux, as anyone:working:strict' <<<"$said"
code_is original

allow_only 'ptrace execmem'
said=$(attach)
code_is patched
"$static" detach -p "$shop"
code_is original
echo "test result: ok. 1 passed; 0 failed; 0 ignored; in $SECONDS s"
