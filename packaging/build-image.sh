#!/bin/sh
# Usage: build-image.sh PROGRAM FOLDER
# Writes an OCI archive whose only program is a static reopt, and prints its path.
set -eu
umask 022

here=$(dirname "$(realpath "$0")")
program=$(realpath "$1")
version=$("$program" --version | cut -d ' ' -f 2)
archive=$2/reopt-$version.oci.tar
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT

install -D -m 755 "$program" "$top/files/usr/bin/reopt"
install -D -m 644 "$here/agent.toml" "$top/files/etc/reopt/agent.toml"
cat "$here/deb/copyright" "$here/../LICENSE-MIT" | install -D -m 644 /dev/stdin "$top/files/usr/share/doc/reopt/copyright"
install -d -m 1777 "$top/files/tmp"
install -d "$top/files/run"
tar -C "$top/files" --owner=0 --group=0 --sort=name -cf "$top/layer.tar" .

image=$top/image:$version
umoci init --layout "$top/image"
umoci new --image "$image"
umoci raw add-layer --image "$image" "$top/layer.tar"
umoci config --image "$image" --os linux --architecture amd64 --config.entrypoint /usr/bin/reopt --config.cmd agent
umoci gc --layout "$top/image"
tar -C "$top/image" --owner=0 --group=0 -cf "$archive" .
echo "$archive"
