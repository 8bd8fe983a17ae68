#!/bin/sh
# Usage: build-rpm.sh PROGRAM FOLDER
# Packages a built reopt, and prints the package's path.
set -eu
umask 022

here=$(dirname "$(realpath "$0")")
program=$(realpath "$1")
version=$("$program" --version | cut -d ' ' -f 2)
top=$(mktemp -d)
trap 'rm -rf "$top"' EXIT

"$here/stage.sh" "$program" "$top/files" usr/lib site-functions
rpmbuild -bb --quiet --target x86_64 --define "_topdir $top" --define "_dbpath $top/database" \
    --define "reopt_version $version" --define "reopt_files $top/files" "$here/reopt.spec" >&2
cp "$top/RPMS/x86_64/reopt-$version-1.x86_64.rpm" "$2/"
echo "$2/reopt-$version-1.x86_64.rpm"
