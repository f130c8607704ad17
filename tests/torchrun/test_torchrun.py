"""`covey exec` beside torchrun itself. tests/torchrun/run starts this on the test hosts' head."""

import contextlib
import json
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

TRAIN = str(Path(__file__).parents[2] / "examples/ddp/train.py")
COVEY = ["covey", "exec"]
PATIENCE = 300

# Steps of 3 s outlast PATIENCE, so a slow run ends only by a signal.
STEPS = ["--steps", "100"]
SLOW = ["--pause", "3"]

SHOW_ENVIRONMENT = """
import json, os, sys
with open(f"{sys.argv[1]}-{os.environ['RANK']}.json", "w") as file:
    json.dump({"argv": sys.argv[2:], "python": sys.prefix, **os.environ}, file)
"""

# docs/torchrun.md states each of these.
ONLY_COVEYS = {"COVEY_TICKET_FD", "PYTHONUNBUFFERED", "PYTHONFAULTHANDLER"}
OTHER_VALUES = {
    "TORCHELASTIC_USE_AGENT_STORE",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_SIGNALS_TO_HANDLE",
}
CHOSEN_FREELY = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}


@pytest.fixture(autouse=True)
def in_own_directory(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    for name in ONLY_COVEYS:
        monkeypatch.delenv(name, raising=False)


def run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def started(*command: str, log: str) -> Iterator["subprocess.Popen[bytes]"]:
    with open(log, "w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield process
        finally:
            process.kill()


def read(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""


def eventually(condition: Callable[[], object], log: str) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, read(log)
        time.sleep(0.1)


def await_match(log: str, pattern: str) -> str:
    eventually(lambda: re.search(pattern, read(log)), log)
    return str(re.findall(pattern, read(log))[0])


def weights_in(output: str) -> str:
    (weights,) = re.findall(r"weights (\w+) after 100 steps", output)
    return str(weights)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory: pytest.TempPathFactory) -> str:
    """The weights that torchrun gives, with three ranks."""
    unused = str(tmp_path_factory.mktemp("plain") / "state.pt")
    return weights_in(run("torchrun", "--nproc-per-node=3", TRAIN, "--checkpoint", unused, *STEPS))


# ---- The same flags ----

STATIC = "--nnodes 2 --nproc-per-node 2 --master-addr head --master-port 29611 --node-rank"


@pytest.mark.parametrize(
    ("nodes", "ranks", "free"),
    [
        (["--standalone --nproc_per_node=2 --max-restarts 3 --role a show.py"], 2, CHOSEN_FREELY),
        (["--rdzv-endpoint 127.0.0.1:29610 --rdzv-id job7 -m show"], 1, set()),
        ([f"{STATIC} 0 show.py", f"{STATIC} 1 show.py"], 4, set()),
    ],
)
def test_ranks_get_the_same_variables(nodes: list[str], ranks: int, free: set[str]) -> None:
    Path("show.py").write_text(SHOW_ENVIRONMENT)
    for command in (["torchrun"], COVEY):
        launchers = [
            subprocess.Popen([*command, *flags.split(), command[0], "--tee", "a b"])
            for flags in nodes
        ]
        assert [launcher.wait(PATIENCE) for launcher in launchers] == [0] * len(nodes)
    assert len(list(Path().glob("*.json"))) == 2 * ranks
    for rank in range(ranks):
        theirs, ours = (json.loads(read(f"{name}-{rank}.json")) for name in ("torchrun", "covey"))
        assert ours.keys() ^ theirs.keys() == ONLY_COVEYS
        assert {name for name in theirs if ours[name] != theirs[name]} - free == OTHER_VALUES


def test_every_flag_of_torchrun_is_known() -> None:
    flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]+", run("torchrun", "--help").split("\n\n")[0]))
    assert "--nproc-per-node" in flags
    for flag in flags - {"--print-completion"}:
        for spelling in (flag, "--" + flag[2:].replace("-", "_")):
            said = subprocess.run([*COVEY, spelling], capture_output=True, text=True).stderr
            assert "unknown option" not in said


def test_logs_have_the_same_layout() -> None:
    flags = "--nproc-per-node 2 --tee 0:1 -r 1:3 --master-port 29612 --rdzv-id id --no-python"
    script = "echo out $RANK; echo err $RANK >&2"
    logs = []
    for command in (["torchrun"], COVEY):
        shown = run(*command, "--log-dir", command[0], *flags.split(), "sh", "-c", script)
        assert re.findall("out .", shown) == ["out 0"]
        (directory,) = Path(command[0]).glob("id_*")
        logs.append(
            {log.relative_to(directory): log.read_text() for log in directory.rglob("*.log")}
        )
    assert logs[0] == logs[1]
    assert len(logs[0]) == 3


# ---- DDP ----


@pytest.mark.parametrize("command", [["torchrun"], COVEY], ids=["torchrun", "covey"])
def test_saves_on_sigterm_and_resumes(command: list[str], undisturbed: str) -> None:
    job = [*command, "--standalone", "--nproc-per-node=3", TRAIN, "--checkpoint=state.pt", *STEPS]
    with started(*job, *SLOW, log="log") as launcher:
        await_match("log", "starting from step 0")
        launcher.send_signal(signal.SIGTERM)
        launcher.wait(PATIENCE)
    (saved,) = re.findall(r"saved step (\d+) on SIGTERM", read("log"))
    output = run(*job)
    assert f"starting from step {saved} " in output
    assert weights_in(output) == undisturbed


def test_nodes_that_each_run_their_share_form_one_group(undisturbed: str) -> None:
    flags = ["--nnodes=3", "--master-addr=node1", TRAIN, "--checkpoint=state.pt", *STEPS]
    launchers = [
        subprocess.Popen(
            ["cluster-exec", f"node{node + 1}", *COVEY, f"--node-rank={node}", *flags],
            stdout=subprocess.PIPE,
            text=True,
        )
        for node in range(3)
    ]
    output = "".join(launcher.communicate(timeout=PATIENCE)[0] for launcher in launchers)
    assert [launcher.returncode for launcher in launchers] == [0, 0, 0]
    assert weights_in(output) == undisturbed


def test_group_forms_again_on_a_spare_when_rank_0s_host_is_lost(undisturbed: str) -> None:
    script = (
        'echo "rank $RANK on $(hostname), $MASTER_ADDR"; '
        '[ $TORCHELASTIC_RESTART_COUNT = 0 ] && set -- "$@" --pause 3; exec python "$@"'
    )
    flags = "--hosts node1,node2,node3,head --nnodes 3 --max-restarts 1 --shutdown-timeout 2"
    job = [*flags.split(), "sh", "-c", script, "sh", TRAIN, "--checkpoint=state.pt", *STEPS]
    with started(*COVEY, *job, log="log") as launcher:
        await_match("log", "starting from step 0")
        launcher.send_signal(signal.SIGUSR1)
        saved = await_match("log", r"saved step (\d+) on SIGUSR1")
        run("cluster-cut", "node1")
        try:
            assert launcher.wait(PATIENCE) == 0, read("log")
        finally:
            run("cluster-heal", "node1")
    assert "rank 0 on node2, 10.77.0.2" in read("log")
    assert f"starting from step {saved} with 3 ranks" in read("log")
    assert weights_in(read("log")) == undisturbed


BATCH_SCRIPT = """#!/bin/bash
#SBATCH --nodes=3 --ntasks-per-node=1 --exclusive --requeue --open-mode=append --output=log
head=$(scontrol show hostnames | head -n 1)
[[ $SLURM_RESTART_COUNT ]] || set -- "$@" --pause 3
{start} --nnodes 3 --nproc-per-node 1 --rdzv-id $SLURM_JOB_ID --rdzv-backend c10d \\
    --rdzv-endpoint $head:29500 --max-restarts 2 "$@"
"""


@pytest.mark.parametrize("start", ["srun covey exec", "covey exec"])
def test_is_warned_preempted_and_requeued_by_slurm(start: str, undisturbed: str) -> None:
    Path("job.sh").write_text(BATCH_SCRIPT.format(start=start))
    job = run("sbatch", "--parsable", "job.sh", TRAIN, "--checkpoint=state.pt", *STEPS).strip()

    def state() -> str:
        return run("squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job).strip()

    try:
        await_match("log", "starting from step 0 with 3 ranks")
        run("scancel", "--signal=USR1", job)
        warned = await_match("log", r"saved step (\d+) on SIGUSR1")
        run("srun", "--partition=urgent", "--nodes=3", "--exclusive", "true")
        (stopped,) = re.findall(r"saved step (\d+) on SIGTERM", read("log"))
        assert int(stopped) > int(warned)
        eventually(lambda: state() == "PENDING", "log")
        run("scontrol", "update", f"JobId={job}", "StartTime=now")  # or it waits two minutes
        eventually(lambda: state() not in ("PENDING", "RUNNING", "COMPLETING"), "log")
        assert state() == "COMPLETED", read("log")
    finally:
        subprocess.run(["scancel", "--quiet", job])
        print(read("log"))
    assert "Restarts=1 " in run("scontrol", "show", "job", job)
    assert re.findall(r"starting from step (\d+)", read("log")) == ["0", stopped]
    assert "starting all ranks again" not in read("log")
    assert weights_in(read("log")) == undisturbed
