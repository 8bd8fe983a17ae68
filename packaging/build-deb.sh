#!/bin/sh
# Usage: build-deb.sh PROGRAM FOLDER
# Packages a built reopt, and prints the package's path.
set -eu
umask 022

here=$(dirname "$(realpath "$0")")
program=$(realpath "$1")
version=$("$program" --version | cut -d ' ' -f 2)
package=$2/reopt_${version}_amd64.deb
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT
chmod 755 "$root"

"$here/stage.sh" "$program" "$root" lib vendor-completions
size=$(du -sk "$root" | cut -f 1)
for script in postinst prerm postrm; do
    install -D -m 755 "$here/deb/$script.sh" "$root/DEBIAN/$script"
done
sed "s/@VERSION@/$version/; s/@SIZE@/$size/" "$here/deb/control" >"$root/DEBIAN/control"
echo /etc/reopt/agent.toml >"$root/DEBIAN/conffiles"
(cd "$root" && find lib usr -type f -exec md5sum {} + | sort -k 2 >DEBIAN/md5sums)
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
