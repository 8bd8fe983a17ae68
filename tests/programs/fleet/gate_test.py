"""The rollout's verdict on figures that a test cannot make a real agent measure, and the names of units."""

import unittest

from gate import COUNTERS, Metrics, Unfit, judge

HEALTHY = """# TYPE reopt_processes gauge
reopt_processes{phase="optimized"} 2
reopt_speedup_ratio{build_id="ab",name="a b"} 1.3
reopt_speedup_ratio{build_id="cd",name="c"} 1.1
reopt_optimized_processes{build_id="ab",name="a b"} 1
reopt_optimized_processes{build_id="cd",name="c"} 1
reopt_config_valid 1
reopt_kill_switch 0
reopt_rollbacks_total 4
reopt_target_crashes_total 4
"""


def verdict(old="", new="", min_speedup=1.05, builds=()):
    before = {"builds": builds, **dict.fromkeys(COUNTERS, 4)}
    try:
        return judge(Metrics(HEALTHY.replace(old, new)), before, min_speedup) or "passes"
    except Unfit as reason:
        return f"fails: {reason}"


class Gate(unittest.TestCase):
    def test_earlier_trouble_does_not_count(self):
        self.assertEqual(verdict(), "passes")

    def test_the_slowest_build_decides(self):
        self.assertRegex(verdict(min_speedup=1.2), 'fails: .*name="c".* is 1.10x, below 1.2x')

    def test_a_build_that_no_rule_covers_any_more_does_not_count(self):
        self.assertEqual(verdict('reopt_optimized_processes{build_id="cd"', "other{", min_speedup=1.2), "passes")

    def test_a_new_build_needs_its_own_speed_up(self):
        unmeasured = ('reopt_speedup_ratio{build_id="cd"', "other{")
        self.assertRegex(verdict(*unmeasured), 'has been measured for .*name="c"')
        self.assertEqual(verdict(*unmeasured, builds=['{build_id="cd",name="c"}']), "passes")

    def test_new_trouble_fails(self):
        self.assertRegex(verdict("crashes_total 4", "crashes_total 5"), "fails: .* crashed")
        self.assertRegex(verdict("rollbacks_total 4", "rollbacks_total 5"), "fails: .* slower")

    def test_missing_evidence_is_no_pass(self):
        self.assertRegex(verdict("reopt_speedup", "other"), "no speed-up has been measured")
        self.assertEqual(verdict('"optimized"', '"waiting"'), "no process is optimized")
        self.assertRegex(verdict("valid 1", "valid 0"), "has not accepted")
        self.assertRegex(verdict("switch 0", "switch 1"), "kill switch")


unittest.main()
