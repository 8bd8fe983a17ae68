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
from fnmatch import fnmatchcase
from pathlib import Path

LOOK_SECONDS = 0.5


def is_of_unit(cgroups: str, unit: str) -> bool:
    """As `reopt attach --unit` decides."""
    names = [unit] if unit.endswith((".service", ".scope", ".slice")) else [f"{unit}.service", f"{unit}@*.service"]
    return any(fnmatchcase(part, name) for part in cgroups.replace("\n", "/").split("/") for name in names)


def is_called(folder: Path, own_name: str, name: str) -> bool:
    """As `reopt attach --name` decides."""
    return fnmatchcase(own_name, name) or fnmatchcase(os.path.basename(os.readlink(folder / "exe")), name)


def cpu_ticks(name: str, unit: str) -> dict[int, int]:
    """Of each process that matches."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            head, _, fields = (folder / "stat").read_bytes().rpartition(b")")
            if name:
                matches = is_called(folder, os.fsdecode(head.partition(b"(")[2]), name)
            else:
                matches = is_of_unit(os.fsdecode((folder / "cgroup").read_bytes()), unit)
            if matches:
                found[int(folder.name)] = int(fields.split()[11])
        except (OSError, IndexError):
            continue  # It has ended.
    return found


def busiest(name: str, unit: str, count: int) -> list[int]:
    before = cpu_ticks(name, unit)
    time.sleep(LOOK_SECONDS)
    used = {pid: ticks - before[pid] for pid, ticks in cpu_ticks(name, unit).items() if pid in before}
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
    pids = busiest(arguments.name, arguments.unit, arguments.processes)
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
