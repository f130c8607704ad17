"""Buffers, which travel in messages, and batches of reads and writes of them."""

from __future__ import annotations

import bisect
from pathlib import Path

from .._errors import Error, Status
from .._memory import RemoteBuffer
from .._native import nanoseconds
from ..actor import _core, _process, _transport
from ..actor._context import context
from ..actor._future import Future
from ._local import Local, LocalMemory
from ._owner import Registration, registered
from ._run import Operation, Run, settle


def is_ibverbs_available() -> bool:
    """Whether this process can open an RDMA device. Covey works with or without one."""
    return any(Path("/dev/infiniband").glob("uverbs*"))


def get_rdma_backend() -> str:
    """What reaches other hosts: "ibverbs" or "tcp". Within a host, memory is copied directly."""
    return "ibverbs" if is_ibverbs_available() else "tcp"


class RDMABuffer:
    """Names memory that any process of the job may read and write. It can travel in messages."""

    def __init__(self, data: LocalMemory) -> None:
        """Registers a contiguous tensor or memoryview, on the host or a GPU, and keeps it alive.

        It stays registered until drop(), or until the actor that made it fails or is killed.
        """
        local = Local(data)
        if not local.size:
            raise ValueError("an RDMABuffer cannot have size 0")
        registration = Registration(local)
        self._remote, self._port = registration.remote, registration.ref
        self._owner = context().actor_instance.actor_id

    @property
    def backend(self) -> str:
        return get_rdma_backend()

    @property
    def owner(self) -> str:
        """The id of the actor that made it."""
        return self._owner

    def size(self) -> int:
        """In bytes."""
        return self._remote.size()

    def read_into(self, dst: LocalMemory, *, timeout: float | None = 60) -> Future[None]:
        """Copies the whole buffer to the start of `dst`."""
        return RDMAAction().read_remote(dst, self).submit(timeout=timeout)

    def write_from(self, src: LocalMemory, *, timeout: float | None = 60) -> Future[None]:
        """Copies all of `src` to the start of the buffer."""
        return RDMAAction().write_remote(self, src).submit(timeout=timeout)

    def drop(self) -> Future[None]:
        """From any process, and any number of times. Once this has succeeded no byte lands."""
        _process.current()
        port = _core.decode(False, self._port)
        registration = registered.get(self._port)
        gone = port.monitor()
        dropped = registration.drop() if registration else None
        if not dropped:
            port.post(None, _core.CALL, "python.drop", b"", None)
            return Future(gone, _confirm)

        def then(_: _core.Handle) -> Future[None]:
            settle(dropped)
            return Future(gone, _confirm)

        return Future(_transport.handle_of(dropped), then)

    def __repr__(self) -> str:
        return f"<RDMABuffer of {self.size()} bytes on {self._remote.device} of {self._owner}>"


def _confirm(gone: _core.Handle) -> None:
    """However the port has ended, the buffer has gone. Only the wait itself can fail."""
    status, cause, _ = gone.result(0)
    if status == Status.CANCELLED:
        raise Error(Status.CANCELLED, f"the drop goes on, but is no longer waited for: {cause}")


class _Ranges:
    """Addresses, as the sorted ends of ranges that do not overlap."""

    def __init__(self) -> None:
        self._ends: list[int] = []

    def overlaps(self, start: int, end: int) -> bool:
        first = bisect.bisect_right(self._ends, start)
        return first % 2 == 1 or first != bisect.bisect_left(self._ends, end)

    def add(self, start: int, end: int) -> None:
        first, last = bisect.bisect_left(self._ends, start), bisect.bisect_right(self._ends, end)
        self._ends[first:last] = [start] * (1 - first % 2) + [end] * (1 - last % 2)


class RDMAAction:
    """Reads and writes that run together, in no order. It can be submitted again and again."""

    def __init__(self) -> None:
        self._operations: list[Operation] = []
        self._filled, self._used = _Ranges(), _Ranges()

    def _add(self, operation: Operation) -> RDMAAction:
        operation.check()
        if operation.size:
            span = operation.local.address, operation.local.address + operation.size
            if (self._used if operation.reads else self._filled).overlaps(*span):
                raise ValueError(
                    "a read's destination overlaps the local memory of another operation of this "
                    "action, and they would race: submit them one after the other"
                )
            for ranges in (self._used, self._filled) if operation.reads else (self._used,):
                ranges.add(*span)
        self._operations.append(operation)
        return self

    def read_remote(self, dst: LocalMemory, src: RDMABuffer) -> RDMAAction:
        """Adds a copy of all of `src` to the start of `dst`."""
        return self._add(Operation(True, Local(dst), _remote_of(src)))

    def write_remote(self, dst: RDMABuffer, src: LocalMemory) -> RDMAAction:
        """Adds a copy of all of `src` to the start of `dst`."""
        return self._add(Operation(False, Local(src), _remote_of(dst)))

    def submit(self, *, timeout: float | None = 60) -> Future[None]:
        """Starts them all. Their local memory is in use until the future has ended."""
        nanoseconds(timeout)
        again = RDMAAction()
        for each in self._operations:
            again._add(each._replace(local=each.local.now()))
        return Run(again._operations, timeout).future()


def _remote_of(buffer: RDMABuffer) -> RemoteBuffer:
    if not isinstance(buffer, RDMABuffer):
        raise TypeError(f"the remote end is a {type(buffer).__name__}, not an RDMABuffer")
    return buffer._remote
