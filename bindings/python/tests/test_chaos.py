"""A short run of chaos.py."""

import re
import subprocess
import sys
from pathlib import Path


def test_a_job_keeps_its_promises_under_faults() -> None:
    """No stall of the machine should reach this lease, so no proc is frozen until it runs out."""
    options = ["--seconds", "5", "--faults", "6", "--lease", "100"]
    command = [sys.executable, str(Path(__file__).with_name("chaos.py")), *options]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    assert run.returncode == 0, run.stdout
    assert re.search(r"[1-9]\d* bytes.*\nchaos: passed", run.stdout), run.stdout
