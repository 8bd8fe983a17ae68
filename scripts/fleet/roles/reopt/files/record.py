"""Runs on a host. Records a service's busiest processes at once, and prints the path of an archive.

For each process the archive has BUILD_ID/PID.profile, and for each build its executable as BUILD_ID/program.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

LOOK_SECONDS = 0.5


def matching(key: str, value: str) -> list[int]:
    """The processes that `reopt attach --KEY VALUE` would follow."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".toml") as rules:
        print("version = 1", "[[match]]", f"{key} = {json.dumps(value, ensure_ascii=False)}", sep="\n", file=rules, flush=True)
        listing = subprocess.run(["reopt", "agent", "--check", "--config", rules.name], capture_output=True, check=False)
    if listing.returncode != 0:
        sys.exit(os.fsdecode(listing.stderr))
    return [int(line.split()[0]) for line in listing.stdout.splitlines()[1:]]


def cpu_ticks(pids: list[int]) -> dict[int, int]:
    found = {}
    for pid in pids:
        try:
            found[pid] = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[11])
        except (OSError, IndexError):
            continue  # It has ended.
    return found


def busiest(pids: list[int], count: int) -> list[int]:
    before = cpu_ticks(pids)
    time.sleep(LOOK_SECONDS)
    used = {pid: ticks - before[pid] for pid, ticks in cpu_ticks(list(before)).items()}
    ranked = sorted(used, key=lambda pid: -used[pid])[:count]
    return [pid for pid in ranked if used[pid] > 0] or ranked


def build_id(profile: Path) -> str | None:
    """Of the executable."""
    with profile.open(encoding="utf-8") as lines:
        modules = (json.loads(line).get("module") for line in lines)
        return next((str(module["build_id"]) for module in modules if module and module.get("main")), None)


def record(pids: list[int], flags: list[str], scratch: Path, archive: tarfile.TarFile) -> list[str]:
    """Returns what went wrong. One process's failure costs no other's profile."""
    runs, problems = [], []
    for pid in pids:
        try:
            # Opened first, since the process may end meanwhile.
            program = open(f"/proc/{pid}/exe", "rb")  # noqa: SIM115
        except OSError as error:
            problems.append(f"process {pid}: {error}")
            continue
        profile = scratch / f"{pid}.profile"
        command = ["reopt", "record", "-p", str(pid), "-o", str(profile), *flags]
        runs.append((program, profile, subprocess.Popen(command, stderr=subprocess.PIPE, text=True)))
    for program, profile, run in runs:
        said = run.communicate()[1].strip().rpartition("\n")[2]
        with program:
            build = build_id(profile) if run.returncode == 0 else None
            if build is None:
                problems.append(said)
                continue
            archive.add(profile, f"{build}/{profile.name}")
            if f"{build}/program" not in archive.getnames():
                member = tarfile.TarInfo(f"{build}/program")
                member.size = os.fstat(program.fileno()).st_size
                archive.addfile(member, program)
    return problems


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", default="")
    parser.add_argument("--unit", default="")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--processes", type=int, required=True)
    parser.add_argument("--max-pause", required=True)
    arguments = parser.parse_args()
    flags = ["--duration", str(arguments.seconds), "--max-pause", arguments.max_pause]
    matches = matching("name", arguments.name) if arguments.name else matching("unit", arguments.unit)
    pids = busiest(matches, arguments.processes)
    if not pids:
        sys.exit(f"no process matches {arguments.name or arguments.unit}")
    descriptor, path = tempfile.mkstemp(prefix="reopt-", suffix=".tar.gz")
    is_useful = False
    try:
        with os.fdopen(descriptor, "wb") as file, tempfile.TemporaryDirectory() as scratch:
            with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
                problems = record(pids, flags, Path(scratch), archive)
            is_useful = len(problems) < len(pids)
    finally:
        if not is_useful:
            os.unlink(path)
    print(*problems, sep="\n", flush=True)
    if not is_useful:
        sys.exit("no process could be recorded")
    print(path)


if __name__ == "__main__":
    main()
