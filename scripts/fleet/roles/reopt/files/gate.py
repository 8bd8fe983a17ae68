"""Runs on a host, and judges it by a health command and by the agent's metrics. Exits with 1 and the reason if it fails."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import time
import urllib.request
from typing import Any

POLL_SECONDS = 0.5
HEALTH_TIMEOUT_SECONDS = 30
# A rise in one of these fails the host.
COUNTERS = {
    "reopt_target_crashes_total": "an optimized process crashed",
    "reopt_rollbacks_total": "the agent rolled back code that was slower",
}


class Unfit(Exception):
    pass


class Metrics:
    def __init__(self, text: str) -> None:
        pairs = (line.rsplit(" ", 1) for line in text.splitlines() if line and not line.startswith("#"))
        self.values = {series: float(value) for series, value in pairs}

    @classmethod
    def scrape(cls, url: str) -> Metrics:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(url, timeout=30) as response:
                return cls(response.read().decode())
        except (OSError, ValueError) as error:
            raise Unfit(f"the agent gives no metrics at {url}: {error}") from error

    def series(self, name: str) -> dict[str, float]:
        """By their labels."""
        return {key[len(name) :]: value for key, value in self.values.items() if key.partition("{")[0] == name}

    def total(self, name: str) -> float:
        return sum(self.series(name).values())

    def optimized_builds(self) -> list[str]:
        return [labels for labels, count in self.series("reopt_optimized_processes").items() if count]

    def speedups(self) -> dict[str, float]:
        """Of the builds that a rule covers now."""
        covered = self.series("reopt_optimized_processes")
        return {labels: ratio for labels, ratio in self.series("reopt_speedup_ratio").items() if labels in covered}

    def processes(self, phase: str) -> int:
        return int(self.series("reopt_processes").get(f'{{phase="{phase}"}}', 0))


def check_health(command: str) -> None:
    try:
        done = subprocess.run(command, shell=True, capture_output=True, timeout=HEALTH_TIMEOUT_SECONDS, check=False)
    except subprocess.TimeoutExpired as error:
        raise Unfit(f"the health check took over {HEALTH_TIMEOUT_SECONDS} s") from error
    if done.returncode != 0:
        output = (done.stdout + done.stderr).decode(errors="replace").strip()[-500:]
        raise Unfit(f"the health check failed with status {done.returncode}: {output}")


def judge(metrics: Metrics, before: dict[str, Any], min_speedup: float) -> str | None:
    """Raises if the host has failed. Otherwise returns what has yet to happen, if anything."""
    for counter, meaning in COUNTERS.items():
        if metrics.total(counter) > before[counter]:
            raise Unfit(meaning)
    if not metrics.total("reopt_config_valid"):
        return "the agent has not accepted the configuration"
    if metrics.total("reopt_kill_switch"):
        return "the kill switch is set"
    if min_speedup <= 0:
        return None
    speedups = metrics.speedups()
    for labels, speedup in speedups.items():
        if speedup < min_speedup:
            raise Unfit(f"the speed-up of {labels} is {speedup:.2f}x, below {min_speedup:g}x")
    if not metrics.processes("optimized"):
        return "no process is optimized"
    for labels in metrics.optimized_builds():
        if labels not in speedups and labels not in before["builds"]:
            return f"no speed-up has been measured for {labels}"
    return None if speedups else "no speed-up has been measured"


def before(arguments: argparse.Namespace) -> str:
    check_health(arguments.health)
    metrics = Metrics.scrape(arguments.url)
    if metrics.total("reopt_kill_switch") and not arguments.resume:
        raise Unfit("the kill switch is set: pass -e reopt_resume=true to release it")
    return json.dumps({"builds": metrics.optimized_builds(), **{counter: metrics.total(counter) for counter in COUNTERS}})


def after(arguments: argparse.Namespace) -> str:
    """The soak starts once there is nothing more to wait for, so that it covers the optimized code."""
    began, soak_began = time.monotonic(), None
    while True:
        time.sleep(POLL_SECONDS)
        metrics, now = Metrics.scrape(arguments.url), time.monotonic()
        awaited = judge(metrics, json.loads(arguments.before), arguments.min_speedup)
        check_health(arguments.health)
        if awaited is None:
            soak_began = soak_began or now
            if now - soak_began >= arguments.soak:
                speedups = "".join(f", {value:.2f}x" for value in metrics.speedups().values())
                return f"healthy, with {metrics.processes('optimized')} optimized{speedups}"
        elif now > (soak_began + arguments.soak if soak_began else began) + arguments.timeout:
            raise Unfit(f"after {now - began:.0f} s, {awaited}")


def restored(arguments: argparse.Namespace) -> str:
    deadline = time.monotonic() + arguments.timeout
    while True:
        try:
            metrics = Metrics.scrape(arguments.url)
            if not metrics.total("reopt_kill_switch"):
                raise Unfit("the agent does not see the kill switch: does reopt_kill_switch agree with it?")
            if left := metrics.total("reopt_changed_processes"):
                raise Unfit(f"the agent still holds {left:.0f} processes")
            return "restored"
        except Unfit:
            if time.monotonic() > deadline:
                raise
        time.sleep(POLL_SECONDS)


def main() -> None:
    steps = {"before": before, "after": after, "restored": restored}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("--url", required=True)
    parser.add_argument("--health", required=True, help="a shell command")
    parser.add_argument("--timeout", type=float, required=True)
    parser.add_argument("--resume", action="store_true", help="accept a kill switch that is set")
    parser.add_argument("--before", help="what the step `before` printed")
    parser.add_argument("--soak", type=float, default=0)
    parser.add_argument("--min-speedup", type=float, default=0)
    arguments = parser.parse_args()
    try:
        print(steps[arguments.step](arguments))
    except Unfit as reason:
        sys.exit(str(reason))


if __name__ == "__main__":
    main()
