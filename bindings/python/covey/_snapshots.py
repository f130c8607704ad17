"""Snapshots: copies of this process's memory that others fetch. See covey/snapshot.h."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from . import _native as c
from ._errors import Status
from ._future import Future, nothing
from ._lifetime import Resource, lock
from ._native import lib
from ._plan import Route, route

Extent: TypeAlias = tuple[int, int]  # an address and a size

TICKET_BYTES = ctypes.sizeof(c.Ticket)


def _extents(extents: Sequence[Extent]) -> tuple[Any, int]:
    return (c.Extent * len(extents))(*extents), len(extents)


class Snapshot(Future[None]):
    """Ends when its readers have released it. Unlike other futures, dropping it cancels it."""

    def __init__(self, pool: int, extents: Sequence[Extent], readers: int, stream: int) -> None:
        ticket = c.Ticket()
        options = c.options(c.SnapshotOptions, readers=readers, stream=stream)
        arguments = pool, *_extents(extents), options, ctypes.byref(ticket)
        super().__init__(lib.covey_snapshot_take, arguments, nothing)
        if (status := self._settle(0)) != Status.PENDING:
            raise c.failure(status)
        self.ticket = bytes(ticket)
        self.size: int = ticket.bytes

    # Bound early, since the module's names may be gone when the interpreter exits.
    def __del__(
        self, getpid: Callable[[], int] = os.getpid, release: Any = lib.covey_python_abandon
    ) -> None:
        if getattr(self, "_started", None) and self._pid == getpid():
            release(self._started[0])
        super().__del__()


class Pool(Resource):
    """The snapshots of one transport, and its way to those of others."""

    def __init__(self, parent: Resource | None, transport: int) -> None:
        """Needs the lock."""
        self._transport = transport
        # A take waits for a copy or a GPU's stream, which is too long to hold `lock`.
        self._taking = 0
        self._taken = threading.Condition(lock)
        with c.signals_blocked():
            super().__init__(parent, c.create(lib.covey_snapshot_pool_create, transport))
        self.window: int = lib.covey_snapshot_pool_window(self._address)

    def _discard(self) -> None:
        address = self._take()
        self._taken.wait_for(lambda: not self._taking)
        lib.covey_snapshot_pool_destroy(address)

    def take(self, extents: Sequence[Extent], readers: int, stream: int) -> Snapshot:
        with lock:
            pool = self._live()
            self._taking += 1
        try:
            return Snapshot(pool, extents, readers, stream)
        finally:
            with lock:
                self._taking -= 1
                self._taken.notify_all()

    def fetch(self, ticket: bytes, extents: Sequence[Extent], stream: int) -> Future[Route]:
        options = c.options(c.TransferOptions, after_stream=stream)
        source = ctypes.byref(c.Ticket.from_buffer_copy(ticket))
        with lock:
            self._live()
            return Future(
                lib.covey_snapshot_fetch,
                (self._transport, source, *_extents(extents), options),
                lambda fetch: route(lib.covey_snapshot_transfer(fetch)),
            )

    def release(self, ticket: bytes) -> None:
        source = ctypes.byref(c.Ticket.from_buffer_copy(ticket))
        with lock:
            if self._address:
                lib.covey_future_release(lib.covey_snapshot_release(self._address, source))

    def usage(self) -> tuple[int, int]:
        """The bytes of the snapshots that are held, and of all its memory."""
        held, allocated = ctypes.c_uint64(), ctypes.c_uint64()
        with lock:
            lib.covey_snapshot_pool_usage(self._live(), ctypes.byref(held), ctypes.byref(allocated))
        return held.value, allocated.value
