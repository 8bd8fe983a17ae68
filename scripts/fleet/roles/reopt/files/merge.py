"""Runs on the control machine. Merges the hosts' archives into one profile and report for each build ID."""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import defaultdict
from pathlib import Path

# A host names the members of its archive, so only these are taken, and never by their own paths.
MEMBER = re.compile(r"([0-9a-f]+|crc32-[0-9a-f]+-\d+)/(program|\d+\.profile)")
PRODUCTS = {
    "report.txt": ["report"],
    "report.html": ["report", "--html"],
    "clang.prof": ["export", "--format", "llvm"],
    "bolt.preagg": ["export", "--format", "bolt"],
}


def unpack(archive: Path, host: str, scratch: Path) -> list[tuple[str, Path]]:
    """Returns each profile with its build ID. The program goes beside it."""
    profiles = []
    with tarfile.open(archive) as members:
        for member in members:
            found = MEMBER.fullmatch(member.name)
            if not found or not member.isfile() or not (content := members.extractfile(member)):
                raise tarfile.TarError(f"unexpected member {member.name!r}")
            build, name = found.groups()
            path = scratch / build / (name if name == "program" else f"{host}-{name}")
            path.parent.mkdir(exist_ok=True)
            draft = path.with_name("draft")
            with draft.open("wb") as file:
                shutil.copyfileobj(content, file)
            draft.replace(path)
            if name != "program":
                profiles.append((build, path))
    return profiles


def reopt(program: str, *arguments: str | Path) -> str | None:
    """Returns the error, if any."""
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    return done.stderr.strip().rpartition("\n")[2] or "reopt failed" if done.returncode else None


def merge(program: str, profiles: list[Path], folder: Path) -> list[str]:
    """Returns a line about each file."""
    folder.mkdir(exist_ok=True)
    merged, binary = folder / "merged.profile", folder / "program"
    if error := reopt(program, "merge", *profiles, "--output", merged):
        return [f"  not merged: {error}"]
    shutil.move(profiles[0].with_name("program"), binary)
    lines = [f"  {merged}"]
    for name, command in PRODUCTS.items():
        (folder / name).unlink(missing_ok=True)
        error = reopt(program, *command, merged, "--binary", binary, "--output", folder / name)
        lines.append(f"  no {name}: {error}" if error else f"  {folder / name}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reopt", required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--unreachable", default="")
    parser.add_argument("--failed", default="")
    parser.add_argument("hosts", nargs="+")
    arguments = parser.parse_args()
    if not shutil.which(arguments.reopt):
        sys.exit(f"cannot run {arguments.reopt} here: install it, or set reopt_local_program")
    lines = [f"{why}: {hosts}" for why in ("unreachable", "failed") if (hosts := getattr(arguments, why))]
    builds: dict[str, list[tuple[str, Path]]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir=arguments.output) as scratch:
        for host in sorted(arguments.hosts):
            try:
                for build, profile in unpack(arguments.output / "hosts" / f"{host}.tar.gz", host, Path(scratch)):
                    builds[build].append((host, profile))
            except (OSError, EOFError, tarfile.TarError) as error:
                lines.append(f"unreadable: {host}: {error}")
        for build, found in builds.items():
            lines.append(f"build {build}: {', '.join(sorted({host for host, _ in found}))}")
            lines += merge(arguments.reopt, [profile for _, profile in found], arguments.output / build)
    summary = "\n".join(lines)
    (arguments.output / "summary.txt").write_text(summary + "\n", encoding="utf-8")
    print(summary)
    if not builds or "  not merged: " in summary:
        sys.exit(1)


if __name__ == "__main__":
    main()
