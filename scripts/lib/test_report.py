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
SKIP = re.compile(r"^skipped: (.*)$", re.MULTILINE)


def main(log: Path) -> None:
    passed = failed = skipped = 0
    for line in log.read_text().splitlines():
        program = json.loads(line)
        name = program["name"].removeprefix("covey:")
        output = program.get("stdout", "") + "\n" + program.get("stderr", "")
        totals = TOTALS.findall(output)
        good, bad = (sum(int(row[column]) for row in totals) for column in (0, 1))
        skips = SKIP.findall(output)
        if program["result"] == "SKIP":
            skips = skips or output.strip().splitlines()[-1:] or ["no reason given"]
        elif program["result"] in ("OK", "EXPECTEDFAIL"):
            good = good if totals else 1
            if not good and not skips:
                skips = ["it ran no test"]
        else:
            bad = max(bad, 1)
        for skip in skips:
            print(f"skipped: {name}: {skip}")
        passed, failed, skipped = passed + good, failed + bad, skipped + len(skips)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")


if __name__ == "__main__":
    if not Path(sys.argv[1]).exists():
        sys.exit("no test ran")
    main(Path(sys.argv[1]))
