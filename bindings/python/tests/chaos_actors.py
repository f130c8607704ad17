"""The actors of chaos.py, and the traffic that they and the controller make.

Every array is a function of its seed, so whoever gets one can check each byte. Any process may be
killed, so each writes what it sees to a shared journal at once, for the controller to judge.
"""

import asyncio
import collections
import concurrent.futures
import contextlib
import gc
import itertools
import json
import os
import random
import time
import traceback
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import covey
import numpy as np
from covey import Status
from covey.actor import (
    Actor,
    ActorError,
    Channel,
    Future,
    Port,
    SupervisionError,
    concurrent_endpoint,
    context,
    endpoint,
    tensor_usage,
)
from covey.rdma import RDMABuffer

RANKS = 3  # of each of the meshes "sync" and "async". A rank's name is like "sync2"
PATIENCE = float(os.environ.get("CHAOS_PATIENCE", 120))

# In words of 8 bytes. Above 256 KiB an array goes by a snapshot.
SMALL, LARGE = (1, 100, 5_000, 32_768), (32_769, 50_000, 300_000)

LOST_RELAY = "a lost relay"  # explains a gap among messages, from then on


def record(kind: str, text: str, ranks: Iterable[str] = ()) -> None:
    """The `kind` is "breach"; "loss", which needs harm to one of `ranks`; or "unsent".

    The text of the last names a message, and then explains a loss that has it among its `ranks`.
    """
    with open(os.environ["CHAOS_JOURNAL"], "a") as journal:
        journal.write(json.dumps([kind, text[-1500:], list(ranks)]) + "\n")


def pattern(seed: int, words: int) -> Any:
    return (np.arange(words, dtype=np.uint64) + np.uint64(seed)) * np.uint64(0x9E3779B97F4A7C15)


def check(what: str, array: Any, seed: int, words: int) -> None:
    if not np.array_equal(array, pattern(seed, words)):
        record("breach", f"wrong bytes in {what} of {words} words")


class Planned(Exception):
    """Raised by an endpoint that is asked to."""


class Hang(Exception):
    pass


# What a call may end with, though no fault has struck.
EXPECTED: dict[str | None, list[type[Exception]]] = {
    "raise": [Planned],
    "cancel": [concurrent.futures.CancelledError],
    "timeout": [TimeoutError],
}


def is_loss(error: BaseException) -> bool:
    while isinstance(error, ActorError):
        error = error.exception
    lost = Status.PEER_LOST, Status.NOT_DELIVERED, Status.STALE
    return isinstance(error, SupervisionError) or getattr(error, "status", None) in lost


class Note(NamedTuple):
    """Describes a message's array, and the reply that it asks for."""

    sender: str
    life: str
    number: int
    # For each rank, the last earlier message that must have reached it: its number and its time.
    follows: dict[str, tuple[int, float]]
    seed: int
    words: int
    reply_words: int
    raises: bool


class Driver:
    """Sends bursts of messages, and checks what comes back.

    On an event loop it awaits. Elsewhere it blocks, and so its coroutines never suspend.
    """

    def __init__(self, name: str, meshes: dict[str, Any], blocks: bool) -> None:
        self.name, self.meshes, self.blocks = name, meshes, blocks
        self.life = os.urandom(8).hex()
        self.numbers = itertools.count(1)
        self.follows: dict[str, tuple[int, float]] = {}
        self.dice = random.Random()
        self.done: collections.Counter[str] = collections.Counter()

    async def wait(self, future: Future[Any]) -> Any:
        if self.blocks:
            with contextlib.suppress(TimeoutError):
                future.exception(PATIENCE)
        elif not future.done():
            task = future.as_asyncio()
            task.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([task], timeout=PATIENCE)
        if not future.done():
            raise Hang(f"no result in {PATIENCE} s")
        return future.get()

    @contextlib.contextmanager
    def judging(self, what: str, ranks: list[str], *expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = error
            while isinstance(cause, ActorError) and isinstance(cause.exception, Exception):
                cause = cause.exception
            if not isinstance(cause, expected):
                line = traceback.extract_tb(error.__traceback__, 2)[-1].lineno
                text = f"{self.name}'s {what} to {ranks}, line {line}: {type(error)}: {error}"
                record("loss" if is_loss(error) else "breach", text, [self.name, *ranks])
                return
            what = type(cause).__name__
        self.done[what] += 1

    def pick(self, one: bool) -> tuple[Any, list[str]]:
        kind, first = self.dice.choice(sorted(self.meshes)), self.dice.randrange(RANKS)
        last = first + 1
        if not one:
            first, last = self.dice.choice([(0, RANKS), (0, RANKS), (0, 2), (1, RANKS)])
        mesh = self.meshes[kind]
        view = mesh if last - first == RANKS else mesh.slice(rank=slice(first, last))
        return view, [f"{kind}{rank}" for rank in range(first, last)]

    def size(self, large: float = 0.4) -> int:
        return self.dice.choice(LARGE if self.dice.random() < large else SMALL)

    def note(self, certain: list[str], words: int, raises: bool = False) -> Note:
        """`certain` are the ranks that must get this message, unless a fault strikes."""
        number, seed = next(self.numbers), self.dice.getrandbits(48)
        follows = dict(self.follows)
        self.follows.update(dict.fromkeys(certain, (number, time.monotonic())))
        return Note(self.name, self.life, number, follows, seed, words, self.size(), raises)

    def check_reply(self, note: Note, reply: Any) -> str:
        name, array = reply
        check(f"{name}'s reply to {self.name}", array, note.seed + 1, note.reply_words)
        self.done["bytes"] += 8 * (note.words + note.reply_words)
        return str(name)

    # Each of these sends at once, and collects its results only after the rest of the burst has
    # been sent. So each is a generator, which yields when it has sent, and then each future.

    def call(self) -> Any:
        verb = self.dice.choice(["call_one", "choose", "call", "try_call", "stream"])
        twist = self.dice.choice([None] * 5 + ["raise", "cancel", "timeout", "drop"])
        mesh, ranks = self.pick(verb == "call_one")
        note = self.note([] if verb == "choose" else ranks, self.size(), twist == "raise")
        target = getattr(mesh, self.dice.choice(["take", "take_slowly", "take_cancellably"]))
        if twist == "timeout":
            target = target.with_timeout(self.dice.uniform(0, 0.02))
        expected = EXPECTED.get(twist, [])
        with self.judging(verb, ranks, *expected):
            array = pattern(note.seed, note.words)
            sent = getattr(target, verb)(note, array)
            array[:] = 0  # the message has a copy
            futures = list(sent) if verb == "stream" else [sent]
            del sent
            yield None
            if twist == "cancel":
                futures[0].cancel()
            answered = []
            while futures and twist != "drop":
                with self.judging("result", ranks, *expected):
                    try:
                        result = yield futures.pop(0)
                    except (TimeoutError, concurrent.futures.CancelledError) as error:
                        if "never sent" in str(error):  # otherwise it must still run
                            record("unsent", f"{note.life}.{note.number}")
                        raise
                    replies = result.values() if verb in ("call", "try_call") else [result]
                    for rank, reply in zip(ranks, replies, strict=False):
                        if isinstance(reply, Exception):
                            with self.judging("result", [rank], *expected):
                                raise reply
                        else:
                            answered.append(self.check_reply(note, reply))
                            assert twist != "raise", "an endpoint's exception is lost"
            assert len(answered) == len(set(answered).intersection(ranks)), answered

    def broadcast(self) -> Any:
        mesh, ranks = self.pick(self.dice.random() < 0.3)
        # Large ones are rare, since their receivers fail if the sender dies before the fetch.
        note = self.note(ranks, self.size(large=0.1))
        with self.judging("broadcast", ranks):
            mesh.take.broadcast(note, pattern(note.seed, note.words))
        yield None

    def forward(self) -> Any:
        (source, first), (mesh, ranks) = self.pick(True), self.pick(False)
        note = self.note([], self.size())
        with self.judging("forward", first + ranks):
            future = mesh.take.call(note, source.make.call_one(note.seed, note.words))
            yield None
            for reply in (yield future).values():
                self.check_reply(note, reply)

    def pour(self) -> Any:
        mesh, ranks = self.pick(True)
        seed, sizes = self.dice.getrandbits(48), [self.size() for _ in range(4)]
        port, receiver = Channel[Any].open()
        with self.judging("port", ranks):
            future = mesh.pour.call_one(port, seed, sizes)
            yield None
            restarts, until = (yield future), time.monotonic() + PATIENCE
            for index, words in enumerate(sizes[: self.dice.randint(2, 4)]):
                # The reply may pass the items, and a port does not notice that their sender dies.
                item = receiver.recv()
                while not item.done():
                    assert time.monotonic() < until, "a port's item has not come"
                    if (yield mesh.pour.call_one(port, 0, [])) != restarts:
                        raise SupervisionError("the port's sender has been replaced")
                check(f"item {index} of a port", item.get(), seed + index, words)
                self.done["bytes"] += 8 * words

    def transfer(self) -> Any:
        mesh, ranks = self.pick(True)
        seed, words = self.dice.getrandbits(48), self.size()
        with self.judging("RDMABuffer", ranks):
            future = mesh.lend.call_one(seed, words)
            yield None
            buffer, array = (yield future), np.zeros(words, np.uint64)
            yield buffer.read_into(array, timeout=PATIENCE)
            check("a read", array, seed, words)
            yield buffer.write_from(pattern(seed + 1, words), timeout=PATIENCE)
            yield buffer.drop()
            with contextlib.suppress(covey.Error):
                yield buffer.write_from(array, timeout=PATIENCE)
                raise AssertionError("a write to a dropped buffer has succeeded")
            yield mesh.inspect.call_one(seed, words)
            self.done["bytes"] += 16 * words

    async def finish(self, errand: Any) -> None:
        with contextlib.suppress(StopIteration):
            future = next(errand)
            while True:
                try:
                    result = await self.wait(future)
                except Exception as error:
                    future = errand.throw(error)
                else:
                    future = errand.send(result)

    async def run(self, seed: int, until: float) -> collections.Counter[str]:
        self.dice.seed(f"{seed} {self.name}")
        self.done = collections.Counter()
        kinds = [self.call] * 6 + [self.broadcast] * 2 + [self.forward, self.pour, self.transfer]
        while True:
            burst = [self.dice.choice(kinds)() for _ in range(self.dice.randint(1, 4))]
            try:
                for errand in burst:
                    next(errand, None)
                for errand in burst:
                    await self.finish(errand)
            finally:
                for errand in burst:  # after a cancel, so that their futures are dropped
                    errand.close()
            if time.monotonic() > until:
                return self.done
            if not self.blocks:
                await asyncio.sleep(0)


class Member(Actor):
    """What the sync and the async actors share."""

    def __init__(self, kind: str, seed: int, array: Any) -> None:
        check("a constructor's argument", array, seed, LARGE[0])
        self.name = f"{kind}{context().actor_instance.rank.rank}"
        self.born = time.monotonic()
        self.last: dict[str, int] = {}
        self.lent: dict[int, tuple[Any, RDMABuffer]] = {}
        self.driver: Driver | None = None

    def __undelivered__(self, text: str) -> bool:
        return True  # drivers close ports early; _take() notices the losses that matter

    def _take(self, note: Note, array: Any) -> Any:
        what, last = f"{note.sender}'s message {note.number} to {self.name}", self.last
        check(what, array, note.seed, note.words)
        if note.number <= last.get(note.life, 0):
            record("breach", f"{what} came after its {last[note.life]}")
        # A gap shows only with the next message, which may come rounds after the fault.
        due, sent = note.follows.get(self.name, (0, 0))
        if last.get(note.life, note.number) < due and sent > self.born:
            excuses = note.sender, self.name, f"{note.life}.{due}", LOST_RELAY
            record("loss", f"{what} came without its {due}", excuses)
        last[note.life] = note.number
        if note.raises:
            raise Planned
        return self.name, pattern(note.seed + 1, note.reply_words)

    def _pour(self, port: Port[Any], seed: int, sizes: list[int]) -> int:
        for index, words in enumerate(sizes):
            port.send(pattern(seed + index, words))
        return context().actor_instance.restarts

    def _lend(self, seed: int, words: int) -> RDMABuffer:
        array = pattern(seed, words)
        self.lent[seed] = array, RDMABuffer(array)
        return self.lent[seed][1]

    def _inspect(self, seed: int, words: int) -> None:
        if seed in self.lent:
            check("a write", self.lent.pop(seed)[0], seed + 1, words)
        else:
            record("loss", f"{self.name} has forgotten a buffer", [self.name])

    def _driver(self, meshes: dict[str, Any], blocks: bool) -> Driver:
        self.driver = self.driver or Driver(self.name, meshes, blocks)
        return self.driver

    def _rest(self) -> tuple[int, int, int]:
        while self.lent:  # their borrowers have died, or have met a failure
            self.lent.popitem()[1][1].drop()
        gc.collect()  # a caught error's traceback may keep a port open, in a cycle
        return os.getpid(), *tensor_usage()[:2]

    def _fail(self, how: str) -> None:
        if how == "raise":
            raise Planned  # in a broadcast, which has no caller to take it
        context().actor_instance.abort("Planned")

    def _sums(self, group: covey.Group, seed: int) -> Iterator[covey.Future[None]]:
        dice = random.Random(seed)
        for step in range(seed, seed + 3):
            words = dice.choice(SMALL + LARGE)
            array = pattern(step, words) * np.uint64(1 << group.rank)
            yield group.all_reduce_async(array)
            if not np.array_equal(array, pattern(step, words) * np.uint64(2**RANKS - 1)):
                record("breach", f"wrong bytes in {self.name}'s all-reduce of {words} words")


class Sync(Member):
    @endpoint
    def take(self, note: Note, array: Any) -> Any:
        return self._take(note, array)

    @endpoint(explicit_response_port=True)
    def take_slowly(self, port: Port[Any], note: Note, array: Any) -> None:
        time.sleep(note.seed % 5 / 1000)
        try:
            reply = self._take(note, array)
        except Planned as error:
            port.exception(error)
        else:
            port.send(reply)

    take_cancellably = take

    @endpoint
    def make(self, seed: int, words: int) -> Any:
        return pattern(seed, words)

    @endpoint
    def pour(self, port: Port[Any], seed: int, sizes: list[int]) -> int:
        return self._pour(port, seed, sizes)

    @endpoint
    def lend(self, seed: int, words: int) -> RDMABuffer:
        return self._lend(seed, words)

    @endpoint
    def inspect(self, seed: int, words: int) -> None:
        self._inspect(seed, words)

    @endpoint
    def rest(self) -> tuple[int, int, int]:
        return self._rest()

    @endpoint
    def fail(self, how: str) -> None:
        self._fail(how)

    @endpoint
    def drive(self, meshes: dict[str, Any], seed: int, until: float) -> Any:
        """One burst, since its mail waits meanwhile. Sync actors that called each other would
        deadlock, so it calls only the async ones."""
        try:
            self._driver({"async": meshes["async"]}, True).run(seed, 0).send(None)
        except StopIteration as end:
            return end.value

    @endpoint
    def reduce(self, seed: int) -> None:
        with covey.Group(name=str(seed), timeout=PATIENCE) as group:
            for future in self._sums(group, seed):
                future.wait()


class Async(Member):
    @endpoint
    async def take(self, note: Note, array: Any) -> Any:
        return self._take(note, array)

    async def _take_slowly(self, note: Note, array: Any) -> Any:
        reply = self._take(note, array)
        await asyncio.sleep(note.seed % 20 / 1000)
        return reply

    take_slowly = concurrent_endpoint(_take_slowly)
    take_cancellably = concurrent_endpoint(cancellable=True)(_take_slowly)

    @endpoint
    async def make(self, seed: int, words: int) -> Any:
        return pattern(seed, words)

    @endpoint
    async def pour(self, port: Port[Any], seed: int, sizes: list[int]) -> int:
        return self._pour(port, seed, sizes)

    @endpoint
    async def lend(self, seed: int, words: int) -> RDMABuffer:
        return self._lend(seed, words)

    @endpoint
    async def inspect(self, seed: int, words: int) -> None:
        self._inspect(seed, words)

    @endpoint
    async def rest(self) -> tuple[int, int, int]:
        return self._rest()

    @endpoint
    async def fail(self, how: str) -> None:
        self._fail(how)

    @concurrent_endpoint
    async def drive(self, meshes: dict[str, Any], seed: int, until: float) -> Any:
        return await self._driver(meshes, False).run(seed, until)

    @concurrent_endpoint
    async def reduce(self, seed: int) -> None:
        async with await covey.Group.join_async(name=str(seed), timeout=PATIENCE) as group:
            for future in self._sums(group, seed):
                await future
