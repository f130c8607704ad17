#!/usr/bin/env python3
"""Runs Covey's GPU tests and benchmarks: all, or those whose names match a pattern."""

from __future__ import annotations

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path

BENCHMARKS = ["gpu_write", "gpu_pages", "gpu_model", "gpu_host", "channel_device"]
BUNDLE = "@BUNDLE@"
FAILURE_LINES = 40


@dataclass
class Run:
    name: str
    command: list[str]
    env: dict[str, str]
    timeout: float
    alone: bool


def list_runs(build: Path) -> list[Run]:
    tests = json.loads((build / "meson-info/intro-tests.json").read_text())
    runs = [
        Run(test["name"], test["cmd"], test["env"], test["timeout"], not test["is_parallel"])
        for test in tests
        if "covey:gpu" in test["suite"]
    ]
    covey = str(build / "launcher/covey")
    return runs + [
        Run(f"bench-{name}", [covey, "bench", name], {}, 300, alone=True) for name in BENCHMARKS
    ]


def move_to_bundle(runs: list[Run], build: Path) -> set[Path]:
    """Points the runs at a bundle's bin/, and returns the programs that must be there."""
    programs = set()

    def moved(text: str) -> str:
        path = build / text
        if not (path.is_file() and os.access(path, os.X_OK) and build in path.parents):
            return text
        programs.add(path)
        return f"{BUNDLE}/bin/{path.name}"

    for run in runs:
        run.command = [moved(word) for word in run.command]
        run.env = {name: moved(text) for name, text in run.env.items() if name != "LD_LIBRARY_PATH"}
    return programs


def execute(run: Run, bundle: Path, limit: float) -> bool:
    command = [word.replace(BUNDLE, str(bundle)) for word in run.command]
    env = {name: text.replace(BUNDLE, str(bundle)) for name, text in run.env.items()}
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            command, env={**os.environ, **env}, stdout=log, stderr=log, start_new_session=True
        )
        try:
            status = process.wait(min(run.timeout, limit))
            verdict = f"FAILED ({status})" if status else "ok"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        lines = log.read().splitlines()
    if verdict == "ok" and not run.name.startswith("bench-"):
        lines = [line for line in lines if "skipped" in line]
    heading = f"{run.name}: {verdict}, {time.monotonic() - start:.1f} s"
    print("\n    ".join([heading, *lines[-FAILURE_LINES:]]), flush=True)
    return verdict == "ok"


def run_all(arguments: list[str]) -> int:
    bundle = Path(__file__).resolve().parent
    parser = argparse.ArgumentParser(prog="test-gpu", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--limit", type=float, default=900, help="seconds for each run, at most")
    parser.add_argument("--runs", type=Path, default=bundle / "runs.json", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    known = [Run(**fields) for fields in json.loads(options.runs.read_text())]
    runs = [run for run in known if any(fnmatch(run.name, each) for each in options.patterns)]
    if not runs:
        parser.error("no name matches; there are " + ", ".join(run.name for run in known))
    try:
        subprocess.run(["nvidia-smi", "-L"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"test-gpu: this host has no working NVIDIA GPU: {error}")

    # Each test's process spends most of its time starting a context, so several go at once.
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 4)) as pool:
        shared = [run for run in runs if not run.alone]
        passed = list(pool.map(lambda run: execute(run, bundle, options.limit), shared))
    passed += [execute(run, bundle, options.limit) for run in runs if run.alone]
    print(f"{sum(passed)} of {len(passed)} ok")
    return 0 if all(passed) else 1


def print_runs(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("build", type=Path)
    parser.add_argument("--bundled", type=Path, help="a file for the names of the programs")
    options = parser.parse_args(arguments)
    runs = list_runs(options.build)
    if options.bundled:
        programs = sorted(move_to_bundle(runs, options.build))
        options.bundled.write_text("".join(f"{program}\n" for program in programs))
    print(json.dumps([asdict(run) for run in runs], indent=1))
    return 0


if __name__ == "__main__":
    sys.exit(print_runs(sys.argv[2:]) if sys.argv[1:2] == ["list"] else run_all(sys.argv[1:]))
