import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
os.environ["PYTHONPATH"] = str(HERE)  # for the frameworks' worker processes


@pytest.fixture
def torchrun():
    """Runs a function of a test module on two ranks."""

    def run(function, *arguments):
        call = f"import {function.__module__} as m; m.{function.__name__}(*{arguments!r})"
        launcher = [sys.executable, "-m", "covey", "exec", "--nproc-per-node", "2", "--no-python"]
        subprocess.run([*launcher, sys.executable, "-c", call], check=True, timeout=900)

    return run


def pytest_terminal_summary(terminalreporter):
    """The totals, as .ci/run reads them."""
    passed, failed, broken, skipped = (
        len(terminalreporter.stats.get(each, []))
        for each in ("passed", "failed", "error", "skipped")
    )
    print(f"\n{passed} passed, {failed + broken} failed, {skipped} skipped")
