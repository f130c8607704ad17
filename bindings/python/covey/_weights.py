"""Weight sync: publishing a state_dict, and subscribing to one."""

import contextlib
import ctypes
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from . import _native as c
from ._dlpack import Loan, Tensor
from ._errors import Error, Status
from ._future import Future, blocking, nothing
from ._lifetime import Resource, lock
from ._memory import Access, Memory
from ._native import lib
from ._streams import Gpu, Stream, after

_REF_DESCRIPTOR = ctypes.byref(ctypes.c_char.in_dll(lib, "covey__ref__descriptor"))


@dataclasses.dataclass(frozen=True)
class Shard:
    """`tensor` is the box that begins at `start` in a tensor of the shape `whole`."""

    tensor: Tensor
    whole: Sequence[int]
    start: Sequence[int]


StateDict: TypeAlias = Mapping[str, Tensor | Shard]


class Report(NamedTuple):
    """What a publisher or a subscriber did last."""

    holders: int  # subscribers that got the publisher's version
    missed: int  # and those that did not
    bytes: int  # that the subscriber fetched
    seconds: float
    backend: str
    relayed: bool  # from another subscriber


def _block(name: str, value: Tensor | Shard, memory: Memory) -> Any:
    block = c.Block(c.encode(name), memory._remote._handle.layout)
    if memory.size():
        block.buffer = memory._live()
        block.data = lib.covey_buffer_data(block.buffer)
    if isinstance(value, Shard):
        dims = block.layout.dims
        if not len(value.whole) == len(value.start) == dims:
            raise Error(Status.INVALID, f"`whole` and `start` must each have {dims} numbers")
        block.whole[:dims] = [c.unsigned(n, "a length", 63) for n in value.whole]
        block.start[:dims] = [c.unsigned(n, "a start", 63) for n in value.start]
    return block


class _Set(Resource):
    """A covey_tensors, and the registrations that it uses."""

    def __init__(self, hub: "Hub", state: StateDict, access: Access) -> None:
        """Needs the lock."""
        if not isinstance(state, Mapping):
            raise TypeError(f"a {type(state).__name__} is no state_dict: give model.state_dict()")
        super().__init__(hub, 0)
        self.state = state
        self.gpus: set[Gpu] = set()
        blocks = []
        for name, value in state.items():
            try:
                loan = Loan(value.tensor if isinstance(value, Shard) else value)
                memory = Memory(self, hub._transport, loan, access)
                blocks.append(_block(name, value, memory))
            except (Error, TypeError, BufferError) as cause:
                status = cause.status if isinstance(cause, Error) else Status.INVALID
                message = cause.message if isinstance(cause, Error) else cause
                raise Error(status, f"tensor {name!r}: {message}") from cause
            self.gpus |= memory._gpus
        self._address = c.create(
            lib.covey_tensors_create, hub._transport, c.array(c.Block, blocks), len(blocks), None
        )

    def _discard(self) -> None:
        lib.covey_tensors_release(self._take())
        self.state = {}


class _End(Resource):
    def __init__(self, hub: "Hub", address: int, sets: list[_Set]) -> None:
        super().__init__(hub, address)
        self._sets = sets
        self._gpus = {gpu for tensors in sets for gpu in tensors.gpus}

    def report(self) -> Report:
        last = c.Report(ctypes.sizeof(c.Report))
        with lock:
            c.check(lib.covey_weights_last(self._live(), ctypes.byref(last)))
        backend = c.decode(last.backend)
        return Report(last.holders, last.missed, last.bytes, last.time / 1e9, backend, last.relayed)

    def _discard(self) -> None:
        lib.covey_future_release(lib.covey_weights_close(self._take()))

    def close(self) -> None:
        """Leaves the hub, and lets go of the tensors."""
        with lock:
            if not self._address:
                return
            left = Future(lib.covey_weights_close(self._take()), nothing)
        left.wait()
        with lock:
            drops = [
                memory._drop(None)
                for tensors in self._sets
                for memory in list(tensors._children)
                if isinstance(memory, Memory)
            ]
            while self._sets:
                self._sets.pop()._discard()
        for drop in drops:
            drop.wait()


class Publisher(_End):
    """One trainer rank, from Hub.publisher()."""

    def publish_async(
        self,
        version: int,
        *,
        subscribers: int = 0,
        keep: bool = False,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Future[None]:
        """Offers the tensors' values as `version`. They must not change until this has ended.

        It waits for every subscriber that the hub knows, and for at least `subscribers` ranks.
        With `keep` the values stay on offer, and must not change, until withdraw().
        """
        options = c.options(
            c.SyncOptions,
            timeout=c.nanoseconds(timeout),
            after_stream=after(stream, self._gpus),
            subscribers=c.unsigned(subscribers, "subscribers"),
            keep=keep,
        )
        version = c.unsigned(version, "the version")
        with lock:
            return Future(lib.covey_weights_publish(self._live(), version, options), nothing)

    publish = blocking(publish_async)

    def withdraw(self) -> None:
        """Ends an offer. On return the values may change."""
        with lock:
            lib.covey_weights_withdraw(self._live())


def _version(update: int) -> int:
    version = ctypes.c_uint64()
    c.check(lib.covey_weights_update_result(update, ctypes.byref(version)))
    return version.value


class Subscriber(_End):
    """One generator rank, from Hub.subscriber()."""

    def update_async(
        self, at_least: int = 0, *, timeout: float | None = None, stream: Stream = None
    ) -> Future[int]:
        """Moves to the newest version, and gives it. Do not use the weights until this has ended.

        It waits for a version if there is none yet, or the newest is below `at_least`.
        """
        options = c.options(
            c.SyncOptions, timeout=c.nanoseconds(timeout), after_stream=after(stream, self._gpus)
        )
        at_least = c.unsigned(at_least, "at_least")
        with lock:
            future = lib.covey_weights_update(self._live(), at_least, options)
        return Future(future, _version)

    update = blocking(update_async)

    def _current(self) -> tuple[int, StateDict | None]:
        version = ctypes.c_uint64()
        with lock:
            served = lib.covey_weights_current(self._live(), ctypes.byref(version))
            return version.value, next((s.state for s in self._sets if s._address == served), None)

    @property
    def version(self) -> int:
        """The version of `current`, or 0."""
        return self._current()[0]

    @property
    def current(self) -> StateDict | None:
        """The state_dict to serve from. None before an update, or after one failed part-way."""
        return self._current()[1]


def _ref(future: int) -> Any:
    return lib.covey_ref_from_message(lib.covey_future_reply(future, 0, _REF_DESCRIPTOR))


class Hub(Resource):
    """Where one model's publishers and subscribers meet. One process listens; others connect.

    All of them need the same `secret_file` (default: COVEY_SECRET_FILE). `advertise` is the
    address at which other hosts reach this process (default: COVEY_ADDRESS).
    """

    def __init__(
        self,
        address: str,
        *,
        listen: bool = False,
        name: str = "weights",
        secret_file: str | os.PathLike[str] | None = None,
        advertise: str | None = None,
        timeout: float | None = None,
    ) -> None:
        """Starts the hub at "host:port" if `listen`, and otherwise waits for it there."""
        if not address.rpartition(":")[2].isdigit():
            raise Error(Status.INVALID, f"the address is {address!r}, not 'host:port'")
        join = c.options(
            c.JoinOptions, address=c.encode(advertise), secret_file=c.encode(secret_file)
        )
        self.address = address  # with the port in use, if it was 0
        self._ref = c.Ref()
        super().__init__(None, c.create(lib.covey_runtime_create, None))
        try:
            c.check(lib.covey_runtime_join(self._address, join, None))
            self._transport = c.create(lib.covey_transport_of, self._root())
            if listen:
                self._listen(name)
            else:
                self._connect(name, c.nanoseconds(timeout))
        except BaseException:
            self.close()
            raise

    def _root(self) -> int:
        return int(lib.covey_runtime_root(self._live()))

    def _listen(self, name: str) -> None:
        port = ctypes.c_uint16()
        c.check(lib.covey_weights_hub_spawn(self._root(), ctypes.byref(self._ref)))
        c.check(lib.covey_publish(self._root(), c.encode(name), self._ref))
        c.check(lib.covey_listen(self._root(), c.encode(self.address), ctypes.byref(port)))
        if self.address.endswith(":0"):
            self.address = f"{self.address[:-2]}:{port.value}"

    def _connect(self, name: str, timeout: int) -> None:
        future = lib.covey_connect(self._root(), c.encode(self.address), timeout)
        service = Future(future, _ref)._finish()
        future = lib.covey_lookup(self._root(), service, c.encode(name), timeout)
        self._ref = Future(future, _ref)._finish()

    def _open(self, function: Any, tensors: _Set, options: Any) -> int:
        return c.create(function, self._root(), self._ref, tensors._address, options)

    @contextlib.contextmanager
    def _opening(self) -> Iterator[None]:
        """Holds the lock, and lets go of the sets that were begun if the end cannot be opened."""
        with lock:
            self._live()
            before = set(self._children)
            try:
                yield
            except BaseException:
                for child in set(self._children) - before:
                    child._discard()
                raise

    def publisher(self, state_dict: StateDict, *, rank: int = 0, ranks: int = 1) -> Publisher:
        """Each publish offers what these very tensors hold then; they are not copied."""
        options = c.options(
            c.PublisherOptions, rank=c.unsigned(rank, "rank"), ranks=c.unsigned(ranks, "ranks")
        )
        with self._opening():
            tensors = _Set(self, state_dict, "r")
            return Publisher(
                self, self._open(lib.covey_weights_publisher, tensors, options), [tensors]
            )

    def subscriber(
        self,
        state_dict: StateDict,
        *,
        spare: StateDict | None = None,
        group: str | None = None,
        rank: int = 0,
        ranks: int = 1,
        backend: str | None = None,
    ) -> Subscriber:
        """Updates fill these very tensors, or take turns between them and those of `spare`.

        The `ranks` subscribers that name the same `group` switch versions together.
        """
        with self._opening():
            sets = [_Set(self, state, "rw") for state in (state_dict, spare) if state is not None]
            options = c.options(
                c.SubscriberOptions,
                group=c.encode(group),
                rank=c.unsigned(rank, "rank"),
                ranks=c.unsigned(ranks, "ranks"),
                spare=None if spare is None else sets[1]._address,
                backend=c.encode(backend),
            )
            # A spare is filled as soon as there is a version, whatever our streams still hold.
            for gpu in {gpu for tensors in sets for gpu in tensors.gpus}:
                gpu.wait()
            return Subscriber(
                self, self._open(lib.covey_weights_subscriber, sets[0], options), sets
            )

    def close(self) -> None:
        """Closes its publishers and subscribers, and stops the hub if it runs here."""
        with lock:
            # Its ends use the buffers until the runtime stops, which then drops them itself.
            for child in self._children:
                child._disown_children()
            runtime = self._take()
        lib.covey_runtime_destroy(runtime)
