"""Runs Covey, the floors and the peers in turn on each workload, and writes the comparison."""

import argparse
import json
import os
import platform
import re
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import report
from targets import PEERS, TARGETS, Result, Target

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE.parent.parent / "scripts"
BUILD = Path(os.environ["BUILD_DIR"])
LOG = BUILD / "peers/log.txt"
MOST_SECONDS = 300
NANOSECONDS = {"ns": 1, "us": 1e3, "ms": 1e6, "s": 1e9}


class NotMeasured(Exception):
    pass


def run(*command: str | Path, timeout: float | None = MOST_SECONDS) -> str:
    """The command's output. Everything that it prints also goes to the log."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise NotMeasured(f"no result within {timeout} s") from None
    with LOG.open("a") as log:
        print("$", *command, "\n" + done.stdout + done.stderr, file=log)
    if done.returncode != 0:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise NotMeasured(lines[0 if lines[0].startswith("covey") else -1].strip()[:200])
    return done.stdout


def place(workload: str) -> list[str | Path]:
    """RoCE devices do not work in a namespace with only loopback, so verbs get a private guest."""
    if workload == "write_verbs":
        return [SCRIPTS / "with-softroce", "env", f"BUILD_DIR={BUILD}", "COVEY_VERBS_DEVICES=rxe0"]
    return [HERE / "isolated"]


def needs_torch(target: Target) -> bool:
    return target.workload.startswith(("sync_", "gpu_cast"))


def is_python(target: Target) -> bool:
    """Covey's package is then installed and run as a peer is."""
    return target.workload.startswith("py_") or needs_torch(target)


def measure_covey(covey: Path, target: Target) -> dict[str, float]:
    """Covey's figure and its floor's."""
    floors = [floor for floor in (target.floor, *target.beside) if floor]
    names = {target.workload: "covey"} | {floor: floor for floor in floors}
    workloads = [name for name in names if not name.startswith(f"{target.workload}_")]
    figures = {}
    output = run(*place(target.workload), covey, "bench", "--json", *workloads)
    for figure in map(json.loads, output.splitlines()):
        if figure["name"] in names:
            scale = NANOSECONDS.get(figure["unit"], 1) / NANOSECONDS.get(target.unit, 1)
            figures[names[figure["name"]]] = figure["value"] * scale
    return figures


class Peers:
    """Each peer that is installed has a version, and each other one a fault."""

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}
        self.faults: dict[str, str] = {}

    def install(self, peer: str) -> None:
        print(f"bench: installing {report.label(peer)}, unless it is there", file=sys.stderr)
        try:
            self.versions[peer] = run(HERE / "peer", "install", peer, timeout=None).split()[-1]
        except NotMeasured as error:
            self.faults[peer] = f"not installed: {error}"

    def measure(self, peer: str, workload: str) -> float:
        if peer in self.faults:
            raise NotMeasured(self.faults[peer])
        output = run(*place(workload), HERE / "peer", "measure", peer, workload)
        figures = [float(line) for line in re.findall(r"^\d[\d.e+-]*$", output, re.MULTILINE)]
        if not figures or min(figures) <= 0:
            raise NotMeasured("it printed no figure")
        return statistics.median(figures)


def measure(covey: Path, target: Target, chosen: list[str], peers: Peers) -> Result:
    """Those who decide the target take turns, so that the machine's drift hits them alike."""
    result = Result(target)
    everybody = ["covey", *(peer for peer in target.peers if peer in chosen)]
    deciders = ["covey"] if target.floor else everybody
    samples: dict[str, list[float]] = {}
    for contender in everybody + deciders * (target.rounds - 1):
        try:
            if contender == "covey" and not is_python(target):
                figures = measure_covey(covey, target)
            else:
                figures = {contender: peers.measure(contender, target.workload)}
            for name, figure in figures.items():
                samples.setdefault(name, []).append(figure)
            outcome = f"{report.number(figures[contender])} {target.unit}"
        except NotMeasured as error:
            outcome = result.reasons[contender] = str(error)
        print(f"{target.workload:16} {contender:24} {outcome}", file=sys.stderr)
    result.figures = {name: statistics.median(values) for name, values in samples.items()}
    if "covey" in result.reasons:  # one wrong round spoils them all
        result.figures.pop("covey", None)
    return result


def machine() -> str:
    model = re.search(r"^model name\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    cpu = model[1] if model else platform.machine()
    return (
        f"{len(os.sched_getaffinity(0))} cores of {cpu}, Linux {platform.release().split('-')[0]}"
    )


def names_from(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        for name in names:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of: {', '.join(known)}")
        return names

    return parse


def parse_arguments() -> argparse.Namespace:
    workloads = [target.workload for target in TARGETS]
    has_gpu = Path("/dev/nvidiactl").exists()
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument(
        "--workloads",
        type=names_from(workloads),
        default=[name for name in workloads if has_gpu or not name.startswith("gpu_")],
        metavar="A,B",
        help=f"some of {', '.join(workloads)} (default: all; gpu_* only with a GPU)",
    )
    parser.add_argument(
        "--peers",
        type=names_from(PEERS),
        default=list(PEERS),
        metavar="A,B",
        help=f"none, or some of {', '.join(PEERS)} (default: all)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=BUILD / "peers",
        metavar="FOLDER",
        help="where performance.md and performance.svg go (default: build/peers)",
    )
    parser.add_argument(
        "--covey", type=Path, metavar="PROGRAM", help="measure this `covey`, and build none"
    )
    parser.add_argument("--install", action="store_true", help="install the peers, and stop")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    targets = [target for target in TARGETS if target.workload in arguments.workloads]
    covey = (arguments.covey or BUILD / "launcher/covey").resolve()
    for step in (["install-packages", "build", "peers"], ["build", "launcher/covey"]):
        if not arguments.covey and subprocess.run([SCRIPTS / step[0], *step[1:]]).returncode != 0:
            return 1
    for folder in (LOG.parent, arguments.out):
        folder.mkdir(parents=True, exist_ok=True)
    LOG.write_text("")
    try:
        run(HERE / "isolated", "true")
    except NotMeasured as error:
        sys.exit(f"bench: cannot make a private network ({error}); run it as root")

    peers = Peers()
    for peer in arguments.peers:
        if any(peer in target.peers for target in targets):
            peers.install(peer)
    if any(map(is_python, targets)):
        peers.install("covey")
    if any(map(needs_torch, targets)):
        peers.install("pytorch")
    if arguments.install:
        for peer, outcome in (peers.versions | peers.faults).items():
            print(report.label(peer), outcome)
        return 1 if peers.faults else 0

    results = [measure(covey, target, arguments.peers, peers) for target in targets]
    for own in ("covey", "whole", "pytorch"):
        peers.versions.pop(own, None)
    table = report.markdown(results, machine(), peers.versions)
    (arguments.out / "performance.md").write_text(table)
    (arguments.out / "performance.svg").write_text(report.chart(results))
    print(table, end="")
    print(f"bench: wrote {arguments.out}/performance.{{md,svg}} and {LOG}", file=sys.stderr)
    return 0 if all("covey" in result.figures for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
