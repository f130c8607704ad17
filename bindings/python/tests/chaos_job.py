"""One job of chaos.py: its controller, which also strikes the faults and judges the journal.

A round has traffic and a few faults, and ends at rest, with every rank back. A loss is explained
only by harm to one of its ranks in the same round. Test hosts share their processes, files and
clock, so the controller can signal and inspect a proc on any of them.
"""

import asyncio
import collections
import contextlib
import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import covey.actor
from chaos_actors import LARGE, LOST_RELAY, PATIENCE, RANKS, Async, Driver, Sync, pattern, record
from covey.actor import MeshFailure, ProcMesh, job_hosts, tensor_usage

ROUND_SECONDS = 1.0
NAMES = [f"{kind}{rank}" for kind in ("sync", "async") for rank in range(RANKS)]

# How much more than at its start a process may hold at the end, once the procs that could be killed
# have been stopped. That pays for its links to the processes that remain. The controller starts
# with no link at all, and may be the agent of the procs too.
PROC_GROWTH = {"descriptors": 16, "shared mappings": 12}
CONTROLLER_GROWTH = {"descriptors": 38, "shared mappings": 12}


class Plan(NamedTuple):
    seed: int
    seconds: float
    lease: float
    hosts: list[str]  # the last is a spare. Empty on this host
    ending: str


class Breach(Exception):
    pass


def say(text: str) -> None:
    print(f"{time.monotonic():.3f} {text}", file=sys.stderr, flush=True)


async def eventually(complaint: Callable[[], Any]) -> None:
    """Waits until the coroutine function has no complaint."""
    until = time.monotonic() + PATIENCE
    while text := await complaint():
        if time.monotonic() > until:
            raise Breach(text)
        await asyncio.sleep(0.05)


class Job:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.dice = plan, random.Random(plan.seed)
        self.counts: collections.Counter[str] = collections.Counter()
        self.spared = self.dice.randrange(RANKS)  # this rank's procs are never killed
        self.by_policy = self.dice.choice(["sync", "async"])
        self.hosts = list(plan.hosts)
        self.pids: dict[str, int] = {}
        self.pidfds: dict[str, int] = {}
        self.journal = open(os.environ["CHAOS_JOURNAL"])  # noqa: SIM115
        self.failures: list[tuple[str, str]] = []
        self.killed: set[str] = set()  # ranks that lose their procs in this round
        self.doomed: set[str] = set()  # ranks whose actors were told to fail in this round
        self.host_lost = False
        self.excuses: set[str] = set()  # these last for the whole job
        covey.actor.unhandled_fault_hook = self.on_failure
        covey.actor.on_signal(lambda _: self.count({"signal hooks": 1}))

        hosts = job_hosts().slice(hosts=slice(0, RANKS if plan.hosts else 1))
        tensor_usage()  # which starts the transport
        self.first_census = self.census()
        self.procs: dict[str, ProcMesh] = {}
        self.meshes: dict[str, Any] = {}
        for kind, cls in ("sync", Sync), ("async", Async):
            if plan.hosts:
                procs = hosts.spawn_procs().rename(hosts="rank")
            else:
                procs = hosts.slice(hosts=0).spawn_procs({"rank": RANKS})
            self.procs[kind] = procs
            if kind == self.by_policy:
                procs = procs.with_options(restarts=10**6, backoff=0.001, report_restarts=True)
            self.meshes[kind] = procs.spawn(kind, cls, kind, 7, pattern(7, LARGE[0]))
        self.constructors = tensor_usage()
        self.driver = Driver("controller", self.meshes, False)

    def rank(self, name: str) -> Any:
        return self.meshes[name[:-1]].slice(rank=int(name[-1]))

    def on_failure(self, failure: MeshFailure) -> None:
        say(f"hears of {failure.mesh_name}{failure.rank}: {failure.cause.splitlines()[-1]}")
        if failure.mesh_name not in self.meshes:
            return  # a proc that died between two actors
        if not failure.restart:
            failure.mesh.respawn(failure.rank)
        self.counts["work: restarts" if failure.restart else "work: respawns"] += 1
        self.failures.append((f"{failure.mesh_name}{failure.rank}", failure.cause))

    # Faults.

    def signal(self, name: str, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.pidfds[name], number)

    async def strike(self, name: str, fault: str) -> None:
        rank, brief = int(name[-1]), self.dice.uniform(0.02, min(0.6, self.plan.lease / 8))
        say(f"strikes {name}, pid {self.pids[name]}: {fault}")
        self.counts[f"fault: {fault}"] += 1
        if fault == "kill":
            self.killed.add(name)
            self.signal(name, signal.SIGKILL)
        elif fault in ("raise", "abort"):
            self.doomed.add(name)
            with self.driver.judging("broadcast", [name]):
                self.rank(name).fail.broadcast(fault)
        elif fault == "stop":
            self.signal(name, signal.SIGSTOP)
            # On a thread, since a sender's event loop may be held up until the proc goes on.
            threading.Timer(brief, self.signal, (name, signal.SIGCONT)).start()
            await asyncio.sleep(brief)
        elif fault == "freeze":  # until Covey gives it up
            self.killed.add(name)
            self.signal(name, signal.SIGSTOP)
        elif fault == "SIGUSR1":
            os.kill(os.getpid(), signal.SIGUSR1)
        elif fault == "cut":
            script = f"cluster-cut $0 && sleep {brief} && cluster-heal $0"
            await asyncio.to_thread(subprocess.check_call, ["sh", "-c", script, self.hosts[rank]])
        elif fault == "lose host":
            self.host_lost = True
            self.excuses.add(LOST_RELAY)
            self.killed |= {f"{kind}{rank}" for kind in self.meshes}
            await asyncio.to_thread(subprocess.check_call, ["cluster-cut", self.hosts[rank]])
            self.hosts[rank] = self.hosts.pop()

    async def strike_some(self, left: float) -> None:
        for name in self.dice.sample(NAMES, self.dice.randint(1, 3)):
            await asyncio.sleep(self.dice.uniform(0, ROUND_SECONDS / 3))
            weights = {"raise": 4, "abort": 4, "stop": 8, "SIGUSR1": 2, "cut": 6 * bool(self.hosts)}
            if int(name[-1]) != self.spared:
                weights["kill"] = 24
                if left > 2 * self.plan.lease:
                    weights |= {"freeze": 2, "lose host": 4 * (len(self.hosts) > RANKS)}
            if name not in self.killed:
                await self.strike(name, *self.dice.choices(list(weights), list(weights.values())))

    # Work.

    async def keep_driving(self, name: str, seed: int, until: float) -> None:
        while time.monotonic() < until:
            seed += 1
            with self.driver.judging("burst", [name]):
                future = self.rank(name).drive.call_one(self.meshes, seed, until)
                self.count(await future)
            await asyncio.sleep(0.01)

    async def keep_reducing(self, kind: str, seed: int, until: float) -> None:
        while time.monotonic() < until:
            seed += 3
            with self.driver.judging("group", [name for name in NAMES if name[:-1] == kind]):
                await self.driver.wait(self.meshes[kind].reduce.call(seed))
            await asyncio.sleep(0.1)

    def count(self, done: dict[str, int]) -> None:
        self.counts.update({f"work: {what}": count for what, count in done.items()})

    async def play(self, left: float | None) -> None:
        """One round. It has no faults if no time is `left`."""
        seed, until = self.dice.getrandbits(40), time.monotonic() + ROUND_SECONDS
        work = [self.keep_driving(name, seed, until) for name in NAMES]
        work += [self.keep_reducing(kind, seed, until) for kind in self.meshes]
        faults = [self.strike_some(left)] if left else []
        own = asyncio.create_task(self.driver.run(seed, until))
        everything = asyncio.gather(own, *work, *faults)
        await asyncio.wait([everything], timeout=2 * PATIENCE)
        if not everything.done():
            raise Breach("a round has not ended")
        everything.result()
        self.count(own.result())
        await eventually(self.unrest)
        self.judge()

    # Checks.

    async def unrest(self, idle: bool = False) -> str | None:
        """What is amiss for a job at rest. If it is `idle`, even spare slabs must have gone."""
        heard = len(self.failures)
        if unheard := (self.killed | self.doomed) - {name for name, _ in self.failures}:
            return f"the owner has not heard of the failure of {unheard}"
        gc.collect()  # as each rank's rest() does
        usage = {"controller": (os.getpid(), *tensor_usage()[:2])}
        for name, future in [(name, self.rank(name).rest.call_one()) for name in NAMES]:
            with self.driver.judging("call_one", [name]):
                usage[name] = await self.driver.wait(future)
            if name not in usage:
                return f"{name} is not back"
            self.follow(name, usage[name][0])
        for name, (_, held, allocated) in usage.items():
            due = self.constructors if name == "controller" else (0, 0)
            if held != due[0] or (idle and allocated != due[1]):
                return f"a leak: {name} holds {held - due[0]} bytes of snapshots, in {allocated}"
        return "ranks go on failing" if len(self.failures) > heard else None

    def follow(self, name: str, pid: int) -> None:
        if self.pids.get(name) == pid:
            return
        if name in self.pids:
            if name not in self.killed:
                raise Breach(f"{name} has a new proc, which no fault explains")
            os.close(self.pidfds[name])
        self.pids[name], self.pidfds[name] = pid, os.pidfd_open(pid)

    def judge(self) -> None:
        harmed = self.killed | self.doomed
        for name, cause in self.failures:
            # The receiver of a broadcast fails if the sender dies before its tensors are fetched.
            if name not in harmed and not (self.killed and "tensors are lost" in cause):
                raise Breach(f"{name} has failed, which no fault explains: {cause}")
        harmed |= {name for name, _ in self.failures}
        entries = [json.loads(line) for line in self.journal.readlines()]
        self.excuses |= {text for kind, text, _ in entries if kind == "unsent"}
        harmed |= self.excuses
        for kind, text, ranks in entries:
            if kind == "breach":
                raise Breach(text)
            if kind == "unsent":
                continue
            if not (harmed.intersection(ranks) or self.host_lost):  # which may have been a relay
                raise Breach(f"no fault explains this: {text}")
            self.counts["work: explained errors"] += 1
        self.failures, self.killed, self.doomed, self.host_lost = [], set(), set(), False
        say("is at rest")

    def census(self) -> dict[tuple[str, str], int]:
        """Of the processes that are never killed."""
        lasting = {name: pid for name, pid in self.pids.items() if int(name[-1]) == self.spared}
        counts = {}
        for name, pid in (lasting | {"controller": os.getpid()}).items():
            counts[name, "descriptors"] = len(os.listdir(f"/proc/{pid}/fd"))
            counts[name, "shared mappings"] = Path(f"/proc/{pid}/maps").read_text().count("memfd:")
        return counts

    async def check_growth(self) -> None:
        first = self.first_census
        for name in NAMES:
            if int(name[-1]) != self.spared:
                await self.driver.wait(self.procs[name[:-1]].slice(rank=int(name[-1])).stop())

        async def excess() -> str | None:
            for (name, what), count in self.census().items():
                growth = CONTROLLER_GROWTH if name == "controller" else PROC_GROWTH
                if count > first[name, what] + growth[what]:
                    return f"a leak: {name} has {count} {what}, and began with {first[name, what]}"
            return None

        await eventually(excess)

    async def run(self) -> None:
        await eventually(self.unrest)
        self.first_census = self.census() | self.first_census
        await self.play(None)
        end = time.monotonic() + self.plan.seconds
        while (left := end - time.monotonic()) > 0:
            await self.play(left)
        await self.play(None)
        await eventually(lambda: self.unrest(idle=True))
        self.judge()
        if self.plan.ending == "exit":
            await self.check_growth()
        print(json.dumps(self.counts), flush=True)
        if self.plan.ending != "exit":
            for name in NAMES:
                self.rank(name).drive.broadcast(self.meshes, 0, time.monotonic() + 1)
            await asyncio.sleep(self.dice.uniform(0, 0.2))
            os.kill(os.getpid(), signal.Signals[self.plan.ending])
            await asyncio.sleep(PATIENCE)


def main(plan: Plan) -> None:
    job = Job(plan)
    try:
        asyncio.run(job.run())
    except Breach as breach:
        record("verdict", str(breach))
        sys.exit(1)


if __name__ == "__main__":
    main(Plan(*json.loads(sys.argv[1])))
