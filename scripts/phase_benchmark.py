#!/usr/bin/env python3
"""How soon a program has its speed-up again after it moves to other code, or calls other targets. Run it as root.

Two copies of the program share one CPU, and `reopt attach` optimizes one. The speed-up in each half second is the ratio
of the rounds that they finish. For each phase this prints when the program first has a third of the gain that it ends
with, which is once the new code is in, and when it first has 80%, which is after the trial that measures that code.
"""

import argparse
import math
import os
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
# Each program, and the commands that start its phases.
PHASES = {
    "xtask/kernels/phases.c": ["phase 0", "phase 1", "phase 2"],
    "tests/programs/speculation/moving_target.c": ["0", "1"],
}
STEP_SECONDS = 0.5
STEPS_PER_PHASE = 44
FINAL_STEPS = 7


def ask(program: "subprocess.Popen[str]", command: str) -> str:
    assert program.stdin and program.stdout
    print(command, file=program.stdin, flush=True)
    for line in program.stdout:
        if line.startswith("= "):
            return str(line[2:])
    raise SystemExit(f"the program ended with status {program.wait()}")


def speedups(programs: "list[subprocess.Popen[str]]") -> list[float]:
    rounds = [[int(ask(program, "rounds")) for program in programs]]
    for _ in range(STEPS_PER_PHASE):
        time.sleep(STEP_SECONDS)
        rounds.append([int(ask(program, "rounds")) for program in programs])
    return [(now[1] - before[1]) / max(now[0] - before[0], 1) for before, now in pairwise(rounds)]


def time_to_reach(ratios: list[float], ratio: float) -> float:
    """Seconds until the middle one of three steps is that high, so that no single step decides."""
    steps = range(1, len(ratios) - 1)
    fast = (step for step in steps if statistics.median(ratios[step - 1 : step + 2]) >= ratio)
    return next(fast, math.inf) * STEP_SECONDS


def measure(reopt: str, source: str, cpu: int) -> None:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        binary = Path(scratch) / "phases"
        subprocess.run(["cc", "-O2", CHECKOUT / source, "-o", binary], check=True)
        programs = []
        for _ in range(2):
            program = subprocess.Popen([binary], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
            programs.append(stack.enter_context(program))
            os.sched_setaffinity(program.pid, [cpu])
            ask(program, "rounds")
        optimizer = stack.enter_context(subprocess.Popen([reopt, "attach", "-p", str(programs[1].pid)], stdout=2))
        stack.callback(optimizer.terminate)
        for phase, command in enumerate(PHASES[source]):
            for program in programs:
                ask(program, command)
            ratios = speedups(programs)
            final = statistics.median(ratios[-FINAL_STEPS:])
            some, most = (time_to_reach(ratios, 1 + share * (final - 1)) for share in (1 / 3, 0.8))
            print(f"{source}, phase {phase}: {final:.2f}x; a third of the gain at {some:.1f} s, 80% at {most:.1f} s")
            print(" ", *(f"{ratio:.2f}" for ratio in ratios), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reopt", help="the binary to measure")
    parser.add_argument("--program", choices=PHASES, help="measure only this one")
    arguments = parser.parse_args()
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cpus[:-1] or cpus)
    for source in [arguments.program] if arguments.program else PHASES:
        measure(arguments.reopt, source, cpus[-1])


if __name__ == "__main__":
    main()
