"""Runs CPython's own regression tests, in an order that the seed decides, until standard input ends."""

import random
import select
import signal
import sys
import unittest

# These compute instead of sleeping, and start few processes.
MODULES = """
    bisect collections contextlib copy csv dataclasses deque descr dict enum exceptions float fractions functools
    generators grammar heapq itertools list long marshal math operator re set sort string struct tuple unicode
"""


class Result(unittest.TestResult):
    def stopTest(self, test: unittest.TestCase) -> None:
        super().stopTest(test)
        if select.select([0], [], [], 0)[0] or not self.wasSuccessful():
            self.stop()


def load_classes() -> list[unittest.TestSuite]:
    modules = (unittest.defaultTestLoader.loadTestsFromName(f"test.test_{name}") for name in MODULES.split())
    return [unittest.TestSuite([tests]) for module in modules for tests in module]


def main(seed: int) -> int:
    # A shell starts background jobs with SIGINT ignored, and a test raises it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    order, result = random.Random(seed), Result()
    while not result.shouldStop:
        classes = load_classes()
        order.shuffle(classes)
        print("ready", flush=True)
        unittest.TestSuite(classes).run(result)
    for test, trace in result.errors + result.failures:
        print(test, trace, sep="\n")
    if not result.wasSuccessful():
        return 1
    print("passed")
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
