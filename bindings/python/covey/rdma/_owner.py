"""A registered buffer, in the process that has its memory.

Any process may drop a buffer. It sends a message to the buffer's port, which closes once the memory
has been released, and waits for that port's end. The death of this process ends the port too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from .. import _native as c
from .._errors import Error
from .._future import Future, nothing
from .._lifetime import POST, expect, forget, lock
from .._memory import RemoteBuffer
from .._native import lib
from .._storages import Claim
from .._streams import gpus_of
from ..actor import _core, _transport
from ..actor._context import context
from ._local import Local

registered: dict[bytes, Registration] = {}  # by the port's reference


class Registration:
    """It is kept, with the memory, until the library has released that."""

    def __init__(self, local: Local) -> None:
        transport, life = _transport.current(), context()._life
        self._transport = transport
        self._local: Local | None = local
        port, target = _core.port(False)
        self._port: _core.Port | None = port
        self.ref = target.encode()[1]
        self._dropped: Future[None] | None = None
        with lock:
            self._claim = Claim([each.tensor for each in local.exports], local.exports, self._evict)
            released = expect(self._on_release)
            access = c.READ if local.read_only else 0
            options = c.options(c.BufferOptions, access=access, release=POST, release_arg=released)
            arguments = transport._live(), local.address, local.size, options
            before = lib.covey_act_for(_core.address(life))  # also on the actor's other threads
            try:
                self._buffer = c.create(lib.covey_buffer_register, *arguments)
            except Error:
                forget(released)
                self._claim.release()
                raise
            finally:
                lib.covey_act_for(before)
            self.remote = RemoteBuffer._at(lib.covey_buffer_handle(self._buffer))
            registered[self.ref] = self
        port.next().watch(transport.process.service, self.drop)
        # Peers cannot see our streams, where kernels may have yet to fill or leave this memory.
        for gpu in gpus_of(local.data, self.remote._handle.device):
            gpu.wait()

    def drop(self) -> Future[None] | None:
        """None if the transport has ended."""
        with lock:
            if not self._dropped and self._transport._address:
                self._dropped = Future(lib.covey_buffer_drop, (self._buffer, 0), nothing)
            return self._dropped

    @contextlib.contextmanager
    def _evict(self, _method: str) -> Iterator[None]:
        self.drop()
        yield

    def _on_release(self) -> None:
        self.drop()  # after its actor's failure, this frees what the library has kept of it
        registered.pop(self.ref, None)
        self._local = None
        self._claim.release()
        self._port = None
