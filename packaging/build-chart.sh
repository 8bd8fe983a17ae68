#!/bin/sh
# Usage: build-chart.sh PROGRAM FOLDER
# Writes the Helm chart's archive, with the program's version and a copy of each linked file, and prints its path.
set -eu
umask 022

here=$(dirname "$(realpath "$0")")
version=$("$(realpath "$1")" --version | cut -d ' ' -f 2)
archive=$2/reopt-$version.tgz
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT

cp -RL "$here/chart" "$top/reopt"
sed -i -E "s/^(version|appVersion):.*/\1: $version/" "$top/reopt/Chart.yaml"
tar -C "$top" --owner=0 --group=0 --sort=name -czf "$archive" reopt
echo "$archive"
