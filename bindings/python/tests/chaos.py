"""Runs jobs of Python actors under seeded faults, and checks Covey's promises all along.

It stops at a hang, a wrong byte, a message out of order, an error that no fault explains, a leak or
an orphan. Otherwise it ends with a count of the faults and of the work. Jobs run on this host, or
under `scripts/with-cluster 4` on the test hosts, whose links are then cut too. CHAOS_PATIENCE is
how many seconds make a hang or a leak (default: 120).
"""

import argparse
import collections
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from chaos_actors import PATIENCE, RANKS
from chaos_job import Plan

JOB_SECONDS = 30


def processes_of(journal: Path) -> list[int]:
    """Every process of a job has the journal's path in its environment."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if f"CHAOS_JOURNAL={journal}".encode() in path.read_bytes().split(b"\0"):
                found.append(int(path.parent.name))
    return found


def run_job(plan: Plan, links: str, folder: Path, log: Path) -> dict[str, int]:
    journal = folder / "journal"
    journal.write_text("")
    command = [sys.executable, str(Path(__file__).with_name("chaos_job.py")), json.dumps(plan)]
    if plan.hosts:
        command[:0] = [sys.executable, "-m", "covey", "run", "--hosts", ",".join(plan.hosts)]
    settings = {
        "CHAOS_JOURNAL": str(journal),
        "COVEY_LEASE": str(plan.lease),
        "COVEY_LINKS": links,
        "COVEY_FAN_OUT": "2",  # so that agents relay
        "COVEY_WORKERS": "2",  # so that what a process holds does not depend on the machine
        "COVEY_COPY_THREADS": "2",
        "OPENBLAS_NUM_THREADS": "1",
    }
    with log.open("a") as errors, (folder / "counts").open("w+") as counts:
        job = subprocess.Popen(command, env=os.environ | settings, stdout=counts, stderr=errors)
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(plan.seconds + 4 * PATIENCE)
            until = time.monotonic() + PATIENCE * (job.returncode is not None)
            while (orphans := processes_of(journal)) and time.monotonic() < until:
                time.sleep(0.1)
        finally:
            for pid in processes_of(journal):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        counts.seek(0)
        printed = counts.read()
    for host in plan.hosts:
        subprocess.run(["cluster-heal", host], stderr=subprocess.DEVNULL, check=False)

    entries = map(json.loads, journal.read_text().splitlines())
    breaches = [text for kind, text, _ in entries if kind in ("breach", "verdict")]
    number = 0 if plan.ending == "exit" else signal.Signals[plan.ending]
    if job.returncode is None:
        breaches.append("the job has not ended")
    elif not printed or job.returncode not in ((-number, 128 + number) if number else (0,)):
        breaches.append(f"the job has ended with status {job.returncode}")
    elif orphans:
        breaches.append(f"the processes {orphans} have outlived their job")
    if breaches:
        print(*log.read_text().splitlines()[-60:], sep="\n", file=sys.stderr)
        sys.exit(f"chaos: FAILED in {plan}, COVEY_LINKS={links}: {breaches[0]}")
    return {**json.loads(printed), f"ending: {plan.ending}": 1}


def total(counts: dict[str, int], kind: str) -> int:
    return sum(count for what, count in counts.items() if what.startswith(kind))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="strike for so long")
    parser.add_argument("--faults", type=int, default=0, help="and until there have been so many")
    parser.add_argument("--seed", type=int, help="an earlier run's choices, but not its timing")
    parser.add_argument("--lease", type=float, default=5, help="raise it on a machine that stalls")
    parser.add_argument("--log", type=Path, help="append the jobs' output to this file")
    options = parser.parse_args()
    seed = random.randrange(1 << 32) if options.seed is None else options.seed
    hosts = [f"node{1 + i}" for i in range(RANKS + 1)] if shutil.which("cluster-cut") else []
    print(f"chaos: --seed {seed}, on {', '.join(hosts) or 'this host'}", flush=True)

    dice, left = random.Random(seed), options.seconds
    counts: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        while left > 0 or total(counts, "fault") < options.faults:
            ending = dice.choice(["exit", "exit", "SIGTERM", "SIGKILL"]) if counts else "exit"
            seconds = min(left, JOB_SECONDS) if left > 0 else JOB_SECONDS / 10
            plan = Plan(dice.getrandbits(32), seconds, options.lease, hosts, ending)
            links, log = dice.choice(["auto", "auto", "tcp"]), options.log or Path(folder, "log")
            counts.update(run_job(plan, links, Path(folder), log))
            left -= seconds
    for kind in ("fault", "ending", "work"):
        named = [(what.partition(": "), count) for what, count in sorted(counts.items())]
        print(f"{kind}:", ", ".join(f"{n} {what[2]}" for what, n in named if what[0] == kind))
    print(f"chaos: passed, with {total(counts, 'fault')} faults")


if __name__ == "__main__":
    main()
