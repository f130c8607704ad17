#!/usr/bin/env python3
"""test_report.py LOG: prints the skips and the totals of a `meson test` log in JSON.

A test program that holds many tests prints "skipped: NAME: REASON" for each skip, and then
"N passed, N failed, N skipped". Any other program counts as one test.
"""

import json
import re
import sys
from pathlib import Path

TOTALS = re.compile(r"^(\d+) passed, (\d+) failed, (\d+) skipped$", re.MULTILINE)
SKIP = re.compile(r"^skipped: (.*?): (.*)$", re.MULTILINE)


def print_skips(program: str, skips: list[tuple[str, str]]) -> None:
    for reason in dict.fromkeys(reason for _, reason in skips):
        tests = [test for test, why in skips if why == reason]
        which = tests[0] if len(tests) == 1 else f"{len(tests)} tests"
        print(f"skipped: {program}: {which}: {reason}")


def main(log: Path) -> None:
    passed = failed = skipped = 0
    for line in log.read_bytes().splitlines():
        program = json.loads(line)
        name = program["name"].removeprefix("covey:")
        output = program.get("stdout", "") + "\n" + program.get("stderr", "")
        totals = TOTALS.findall(output)
        good, bad = (sum(int(row[column]) for row in totals) for column in (0, 1))
        skips = SKIP.findall(output)
        if program["result"] == "SKIP":
            last_line = (output.strip() or "no reason given").splitlines()[-1]
            skips = skips or [("all", last_line)]
        elif program["result"] in ("OK", "EXPECTEDFAIL"):
            good = good if totals else 1
            if not good and not skips:
                skips = [("all", "it ran no test")]
        else:
            bad = max(bad, 1)
        print_skips(name, skips)
        passed, failed, skipped = passed + good, failed + bad, skipped + len(skips)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")


if __name__ == "__main__":
    if not Path(sys.argv[1]).exists():
        sys.exit("no test ran")
    main(Path(sys.argv[1]))
