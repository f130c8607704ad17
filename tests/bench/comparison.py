"""The verdicts and the chart of scripts/bench."""

import sys
import unittest
from pathlib import Path
from xml.etree import ElementTree

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "bench/peers"))

import report
from targets import Result, Target

TIME = Target("time", "ns", ("erlang", "caf"), 5)
RATE = Target("rate", "GB/s", ("mpi",), 0.9, "floor_memcpy")
SIZE = Target("size", "B", limit=320)


def met(target: Target, **figures: float) -> bool | None:
    return report.verdict(Result(target, figures))[1]


class Comparison(unittest.TestCase):
    def test_a_time_is_held_against_the_fastest_peer(self) -> None:
        self.assertIs(met(TIME, covey=100, erlang=500, caf=9000), True)
        self.assertIs(met(TIME, covey=101, erlang=500, caf=9000), False)

    def test_a_missing_peer_can_lose_a_target_but_not_meet_it(self) -> None:
        self.assertIs(met(TIME, covey=100, caf=9000), None)
        self.assertIs(met(TIME, covey=100, caf=200), False)

    def test_a_rate_is_held_against_its_floor(self) -> None:
        self.assertIs(met(RATE, covey=9.5, floor_memcpy=10, mpi=20), True)
        self.assertIs(met(RATE, covey=8.5, floor_memcpy=10, mpi=1), False)
        self.assertIs(met(RATE, covey=9.5, mpi=1), None)

    def test_a_limit_needs_only_covey(self) -> None:
        self.assertIs(met(SIZE, covey=320), True)
        self.assertIs(met(SIZE, covey=321), False)
        self.assertIs(met(SIZE), None)

    def test_the_table_and_chart_show_ratios_and_gaps(self) -> None:
        results = [Result(TIME, {"covey": 40, "erlang": 500}, {"caf": "not installed"})]
        table = report.markdown(results, "a machine", {"erlang": "25"})
        self.assertIn("| 40 | Erlang/OTP 500 | 12.5x |", table)
        self.assertIn("- `time`, CAF: not installed", table)
        self.assertIn("12.5x", ElementTree.fromstring(report.chart(results)).itertext())


if __name__ == "__main__":
    unittest.main()
