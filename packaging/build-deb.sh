#!/bin/sh
# Usage: build-deb.sh PROGRAM FOLDER
# Packages a built reopt, and prints the package's path. The program writes its own manual and completions.
set -eu
umask 022

here=$(dirname "$(realpath "$0")")
program=$(realpath "$1")
version=$("$program" --version | cut -d ' ' -f 2)
package=$2/reopt_${version}_amd64.deb
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

put() {
    install -D -m "$1" "$2" "$root/$3"
}

put 755 "$program" usr/bin/reopt
put 644 "$here/agent.toml" etc/reopt/agent.toml
put 644 "$here/reopt-agent.service" lib/systemd/system/reopt-agent.service
put 644 "$here/../userspace/cli/src/gdb/reopt_gdb.py" usr/share/reopt/reopt_gdb.py
put 644 "$here/../scripts/prometheus/alerts.yml" usr/share/reopt/alerts.yml
put 644 "$here/../README.md" usr/share/doc/reopt/README.md
put 644 "$here/../CHANGELOG.md" usr/share/doc/reopt/CHANGELOG.md
cp -R "$here/../docs" "$root/usr/share/doc/reopt/"
cat "$here/deb/copyright" "$here/../LICENSE-MIT" >"$root/usr/share/doc/reopt/copyright"

"$program" manual "$root/usr/share/man/man1"
gzip -9n "$root"/usr/share/man/man1/*.1
for pair in bash:bash-completion/completions/reopt zsh:zsh/vendor-completions/_reopt \
    fish:fish/vendor_completions.d/reopt.fish; do
    put 644 /dev/null "usr/share/${pair#*:}"
    "$program" completions "${pair%%:*}" >"$root/usr/share/${pair#*:}"
done

size=$(du -sk "$root" | cut -f 1)
for script in postinst prerm postrm; do
    put 755 "$here/deb/$script.sh" "DEBIAN/$script"
done
sed "s/@VERSION@/$version/; s/@SIZE@/$size/" "$here/deb/control" >"$root/DEBIAN/control"
echo /etc/reopt/agent.toml >"$root/DEBIAN/conffiles"
(cd "$root" && find lib usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
