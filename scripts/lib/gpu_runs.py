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
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

BENCHMARKS = ["gpu_write", "gpu_pages", "gpu_model", "gpu_delta", "gpu_host", "channel_device"]
BUNDLE = "@BUNDLE@"
FAILURE_LINES = 40


@dataclass
class Run:
    name: str
    command: list[str]
    env: dict[str, str]
    timeout: float
    alone: bool

    def moved(self, old: str, new: str) -> Run:
        command = [word.replace(old, new) for word in self.command]
        env = {name: text.replace(old, new) for name, text in self.env.items()}
        return replace(self, command=command, env=env)


def introspect(build: Path, topic: str) -> list[dict[str, Any]]:
    return list(json.loads((build / f"meson-info/intro-{topic}.json").read_text()))


def gpu_tests(build: Path) -> list[dict[str, Any]]:
    return [test for test in introspect(build, "tests") if "covey:gpu" in test["suite"]]


def own_env(test: dict[str, Any]) -> dict[str, str]:
    """Meson's library path would replace the one by which some hosts find the driver."""
    return {name: text for name, text in test["env"].items() if name != "LD_LIBRARY_PATH"}


def list_runs(build: Path) -> list[Run]:
    runs = [
        Run(test["name"], test["cmd"], own_env(test), test["timeout"], not test["is_parallel"])
        for test in gpu_tests(build)
    ]
    covey = str(build / "launcher/covey")
    return runs + [
        Run(f"bench-{name}", [covey, "bench", name], {}, 300, alone=True) for name in BENCHMARKS
    ]


def stage_bundle(build: Path, bundle: Path) -> list[Path]:
    """Gives the bundle its runs and a build/ of links into bin/; returns what bin/ must hold."""
    needed = {target for test in gpu_tests(build) for target in test["depends"]}
    programs = [
        Path(target["filename"][0])
        for target in introspect(build, "targets")
        if target["type"] == "executable" and (target["id"] in needed or target["name"] == "covey")
    ]
    for program in programs:
        link = bundle / "build" / program.relative_to(build)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(bundle / "bin" / program.name, link.parent))
    runs = [run.moved(str(build), f"{BUNDLE}/build") for run in list_runs(build)]
    (bundle / "runs.json").write_text(json.dumps([asdict(run) for run in runs], indent=1))
    return programs


def bundled_runs() -> list[Run]:
    bundle = Path(__file__).resolve().parent
    listed = json.loads((bundle / "runs.json").read_text())
    return [Run(**fields).moved(BUNDLE, str(bundle)) for fields in listed]


def execute(run: Run, limit: float) -> bool:
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            run.command,
            env={**os.environ, **run.env},
            stdout=log,
            stderr=log,
            start_new_session=True,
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
    parser = argparse.ArgumentParser(prog="test-gpu", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--limit", type=float, default=900, help="seconds for each run, at most")
    parser.add_argument("--build", type=Path, help="a build directory, in place of this bundle")
    options = parser.parse_args(arguments)
    known = list_runs(options.build) if options.build else bundled_runs()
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
        passed = list(pool.map(lambda run: execute(run, options.limit), shared))
    passed += [execute(run, options.limit) for run in runs if run.alone]
    print(f"{sum(passed)} of {len(passed)} ok")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    if sys.argv[1:2] == ["--stage"]:
        print(*stage_bundle(Path(sys.argv[2]), Path(sys.argv[3])), sep="\n")
    else:
        sys.exit(run_all(sys.argv[1:]))
