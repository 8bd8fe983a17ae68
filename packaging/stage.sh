#!/bin/sh
# Usage: stage.sh PROGRAM ROOT LIB ZSH
# Lays out a package's files under ROOT. The program writes its own manual and completions. Distributions differ in the
# folder LIB that has systemd's units, and in the folder ZSH for that shell's completions.
set -eu
umask 022

here=$(dirname "$(realpath "$0")")
program=$(realpath "$1")
root=$2

put() {
    install -D -m "$1" "$2" "$root/$3"
}

put 755 "$program" usr/bin/reopt
put 644 "$here/agent.toml" etc/reopt/agent.toml
put 644 "$here/reopt-agent.service" "$3/systemd/system/reopt-agent.service"
put 644 "$here/../userspace/cli/src/gdb/reopt_gdb.py" usr/share/reopt/reopt_gdb.py
put 644 "$here/../scripts/prometheus/alerts.yml" usr/share/reopt/alerts.yml
put 644 "$here/../README.md" usr/share/doc/reopt/README.md
put 644 "$here/../CHANGELOG.md" usr/share/doc/reopt/CHANGELOG.md
cp -R "$here/../docs" "$root/usr/share/doc/reopt/"
cat "$here/deb/copyright" "$here/../LICENSE-MIT" >"$root/usr/share/doc/reopt/copyright"

"$program" manual "$root/usr/share/man/man1"
gzip -9n "$root"/usr/share/man/man1/*.1
for pair in bash:bash-completion/completions/reopt "zsh:zsh/$4/_reopt" \
    fish:fish/vendor_completions.d/reopt.fish; do
    put 644 /dev/null "usr/share/${pair#*:}"
    "$program" completions "${pair%%:*}" >"$root/usr/share/${pair#*:}"
done
