#!/bin/bash
# Usage: code-state.sh PID
# Prints "original" if every byte of the process's code is what its file has, and otherwise "patched".
set -euo pipefail

state=
while read -r range rights offset _ inode _; do
    if [ "$rights" != r-xp ] || [ "$inode" = 0 ]; then continue; fi
    start=$((16#${range%-*})) end=$((16#${range#*-})) offset=$((16#$offset))
    file=$(printf '/proc/%d/map_files/%x-%x' "$1" $start $end)
    rest=$(($(stat -L -c %s "$file") - offset))
    length=$((end - start < rest ? end - start : rest))
    dd if="/proc/$1/mem" of="/run/code-$$" bs=1M iflag=skip_bytes,count_bytes skip=$start count=$length status=none
    if cmp -s -n $length "/run/code-$$" "$file" 0 $offset; then state=${state:-original}; else state=patched; fi
    rm "/run/code-$$"
done <<<"$(cat "/proc/$1/maps")"
echo "${state:?the process has no code}"
