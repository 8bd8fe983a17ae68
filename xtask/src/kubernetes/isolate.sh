#!/bin/bash
# Usage: isolate.sh FILE... -- COMMAND...
# Runs packaging/sandbox.sh with its own network, host name and subtree of control groups, and removes that subtree.
set -euo pipefail

groups=()
remove_groups() {
    for group in "${groups[@]}"; do
        # The sandbox's processes take a moment to end.
        for _ in {1..100}; do
            find "$group" -depth -type d -delete 2>/dev/null && continue 2
            sleep 0.1
        done
        echo "isolate.sh: cannot remove $group" >&2
    done
}
trap remove_groups EXIT

while read -r kind mount options; do
    # In version 2, a group that has processes cannot hand its controllers down, so the subtree starts at the top.
    parent=$mount
    while IFS=: read -r _ controllers path; do
        if [[ $kind = cgroup && -n $controllers && ,$options, = *,$controllers,* ]]; then parent=$mount$path; fi
    done </proc/self/cgroup
    group=$parent/reopt-kubernetes-$$
    mkdir "$group"
    groups+=("$group")
    if [[ $kind = cgroup && $options = *cpuset* ]]; then
        for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$group/$file"; done
    fi
done < <(findmnt --raw --noheadings --types cgroup,cgroup2 --output FSTYPE,TARGET,FS-OPTIONS)

(
    for group in "${groups[@]}"; do echo 0 >"$group/cgroup.procs"; done
    exec timeout --foreground --signal=KILL 1500 unshare --net --uts --ipc --cgroup packaging/sandbox.sh "$@"
)
