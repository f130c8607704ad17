"""Plans, and the options and results that they share with single transfers."""

import ctypes
import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from . import _native as c
from ._errors import Error, Status
from ._future import Future, blocking, interruptible
from ._lifetime import Resource, lock
from ._memory import Memory, RemoteBuffer, View
from ._native import lib
from ._streams import Gpu, Stream, after


class Route(NamedTuple):
    """How a transfer travelled: its backend, then 'direct' or 'staged' and why."""

    backend: str
    path: str


def route(future: int, index: int = 0) -> Route:
    backend = lib.covey_transfer_backend(future, index)
    return Route(c.decode(backend), c.decode(lib.covey_transfer_path(future, index)))


def transfer_options(
    gpus: Collection[Gpu],
    stream: Stream,
    timeout: float | None,
    backend: str | None,
    notify: int | None = None,
    payload: bytes = b"",
) -> Any:
    payload = c.binary(payload, "the payload")
    if len(payload) > c.PAYLOAD_BYTES:
        raise Error(Status.LIMIT, f"a payload is at most {c.PAYLOAD_BYTES} bytes")
    if isinstance(notify, bool) or (payload and notify is None):
        raise Error(Status.INVALID, "`notify` must be a tag: a number, such as 0")
    notification = None
    if notify is not None:
        notification = ctypes.pointer(c.Notification(c.unsigned(notify, "the tag")))
        notification.contents.length = len(payload)
        notification.contents.payload[: len(payload)] = payload
    return c.options(
        c.TransferOptions,
        timeout=c.nanoseconds(timeout),
        backend=c.encode(backend),
        notify=notification,
        after_stream=after(stream, gpus),
    )


class Stride(NamedTuple):
    """Repeats a range, so many bytes apart at each end."""

    repeats: int
    local: int
    remote: int


@dataclasses.dataclass(frozen=True)
class Range:
    """`local` is the first run of bytes, and `offset` its place in `remote`."""

    local: View
    remote: RemoteBuffer
    offset: int = 0
    strides: Sequence[Stride] = ()  # outermost first

    def _struct(self, transport: int) -> Any:
        strides = [c.Stride(*(c.unsigned(n, "a stride") for n in each)) for each in self.strides]
        return c.Range(
            self.local._within(transport),
            self.remote._pointer(),
            c.unsigned(self.offset, "the offset"),
            c.array(c.Stride, strides),
            len(strides),
        )


@dataclasses.dataclass(frozen=True)
class Pages:
    """An array of pages at each end. A stride of 0 means `page_bytes`."""

    local: View
    remote: RemoteBuffer
    page_bytes: int
    offset: int = 0
    local_stride: int = 0
    remote_stride: int = 0

    def _struct(self, transport: int) -> Any:
        names = "offset", "page_bytes", "local_stride", "remote_stride"
        numbers = {name: c.unsigned(getattr(self, name), name) for name in names}
        return c.Pages(self.local._within(transport), self.remote._pointer(), **numbers)


class PlanFuture(Future[dict[int, Route]]):
    """A run of a plan. Its result has each peer's route."""

    def __init__(self, start: Any, arguments: tuple[Any, ...], peers: Sequence[int]) -> None:
        super().__init__(
            start, arguments, lambda run: {p: route(run, i) for i, p in enumerate(peers)}
        )
        self._peers = peers

    def failures(self) -> dict[int, Error]:
        """The peers that have not succeeded; those still running have Status.PENDING."""
        return {peer: error for i, peer in enumerate(self._peers) if (error := self._failure(i))}


def _indices(values: Iterable[int]) -> Any:
    return c.array(ctypes.c_uint32, [c.unsigned(value, "an index", 32) for value in values])


class Plan(Resource):
    """Many ranges, checked once and run many times; from Transport.plan() or paged_plan()."""

    def __init__(
        self, parent: Resource, address: int, memories: Collection[Memory], *, reading: bool
    ) -> None:
        super().__init__(parent, address)
        self._memories = memories
        self._reading = reading
        self._gpus = {gpu for memory in memories for gpu in memory._gpus}
        count = lib.covey_plan_peer_count(address)
        self.peers: tuple[int, ...] = tuple(lib.covey_plan_peer(address, i) for i in range(count))

    def _start(self, function: Any, *arguments: Any) -> PlanFuture:
        filling = self._reading and function is not lib.covey_plan_prepare
        with lock:
            for memory in self._memories:
                # One that the program has deregistered fails only its own peer's part, in C.
                if memory._address or memory._moved:
                    memory._use(filling=filling)
            return PlanFuture(function, (self._live(), *arguments), self.peers)

    @interruptible
    def prepare_async(
        self, *, timeout: float | None = None, backend: str | None = None
    ) -> PlanFuture:
        """Connects and attaches now, which the first run would otherwise do."""
        return self._start(lib.covey_plan_prepare, transfer_options((), None, timeout, backend))

    @interruptible
    def run_async(
        self,
        indices: Iterable[int] | None = None,
        *,
        notify: int | None = None,
        payload: bytes = b"",
        timeout: float | None = None,
        backend: str | None = None,
        stream: Stream = None,
    ) -> PlanFuture:
        """Moves every range, or those with these numbers."""
        options = transfer_options(self._gpus, stream, timeout, backend, notify, payload)
        if indices is None:
            return self._start(lib.covey_plan_run, options)
        chosen = _indices(indices)
        return self._start(lib.covey_plan_run_some, chosen, len(chosen), options)

    @interruptible
    def run_pages_async(
        self,
        local: Iterable[int],
        remote: Iterable[int],
        *,
        notify: int | None = None,
        payload: bytes = b"",
        timeout: float | None = None,
        backend: str | None = None,
        stream: Stream = None,
    ) -> PlanFuture:
        """In every array of a paged plan, moves between pages `local[i]` and `remote[i]`."""
        here, there = _indices(local), _indices(remote)
        if len(here) != len(there):
            raise Error(Status.INVALID, f"{len(here)} local pages meet {len(there)} remote ones")
        options = transfer_options(self._gpus, stream, timeout, backend, notify, payload)
        return self._start(lib.covey_plan_run_pages, here, there, len(here), options)

    prepare = blocking(prepare_async)
    run = blocking(run_async)
    run_pages = blocking(run_pages_async)

    def _discard(self) -> None:
        lib.covey_plan_destroy(self._take())
