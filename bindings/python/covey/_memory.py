"""Registered memory, its views and grants, and the remote buffers that name it."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeAlias

from . import _native as c
from ._dlpack import Export, place_of
from ._errors import Error, Status
from ._future import Future, blocking, interruptible, nothing
from ._lifetime import POST, Resource, expect, forget, lock
from ._native import lib
from ._storages import Claim
from ._streams import gpus_of
from ._torch import mark_changed

Access: TypeAlias = Literal["r", "w", "rw"]

_ACCESS = {None: 0, "r": c.READ, "w": c.WRITE, "rw": c.READ | c.WRITE}


def _access(access: Access | None) -> int:
    if access not in _ACCESS:
        raise Error(Status.INVALID, f"the access is {access!r}; it must be 'r', 'w' or 'rw'")
    return _ACCESS[access]


class RemoteBuffer:
    """Names registered memory to any process. It holds no keys, and can be pickled."""

    def __init__(self, encoded: bytes) -> None:
        """Takes what `bytes(remote)` or covey_handle_to_bytes() gave."""
        encoded = c.binary(encoded, "the encoding")
        self._handle = c.Handle()
        c.check(lib.covey_handle_from_bytes(encoded, len(encoded), ctypes.byref(self._handle)))

    @classmethod
    def _at(cls, address: int) -> "RemoteBuffer":
        remote = cls.__new__(cls)
        remote._handle = c.copy(c.Handle, address)
        return remote

    def __bytes__(self) -> bytes:
        encoded, length = ctypes.create_string_buffer(c.HANDLE_BYTES), ctypes.c_size_t()
        c.check(lib.covey_handle_to_bytes(self._pointer(), encoded, ctypes.byref(length)))
        return encoded.raw[: length.value]

    def __reduce__(self) -> tuple[type["RemoteBuffer"], tuple[bytes]]:
        return RemoteBuffer, (bytes(self),)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RemoteBuffer) and bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))

    def __repr__(self) -> str:
        return f"<RemoteBuffer {self.dtype}{list(self.shape)} on {self.device} of {self.owner:#x}>"

    def _pointer(self) -> Any:
        return ctypes.pointer(self._handle)

    def size(self) -> int:
        """In bytes."""
        return int(self._handle.bytes)

    @property
    def owner(self) -> int:
        """The id of the transport that has the memory."""
        return int(self._handle.owner)

    @property
    def device(self) -> str:
        """'cpu', or 'cuda:N' as the owner counts."""
        return "cpu" if self._handle.device == c.HOST else f"cuda:{self._handle.device - 1}"

    @property
    def dtype(self) -> str:
        """As safetensors names it, such as 'BF16'."""
        return c.decode(lib.covey_dtype_name(self._handle.layout.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._handle.layout.shape[: self._handle.layout.dims])

    @property
    def strides(self) -> tuple[int, ...] | None:
        """In elements; None if the tensor is dense and row-major."""
        strides = tuple(self._handle.layout.strides[: self._handle.layout.dims])
        return strides if any(strides) else None


class Memory(Resource):
    """A registered tensor, from Transport.register_tensor(). It keeps the tensor alive."""

    def __init__(
        self, parent: Resource, transport: int, export: Export, access: Access | None
    ) -> None:
        """Needs the lock."""
        rights = _access(access)
        if export.read_only and rights & c.WRITE:
            raise Error(Status.DENIED, "the tensor is read-only, so nothing may be written to it")
        claim = Claim([export.tensor], [export], self._evict)
        released = expect(claim.release)
        options = c.options(
            c.BufferOptions,
            access=c.READ if export.read_only else rights,
            release=POST,
            release_arg=released,
        )
        try:
            buffer = c.create(
                lib.covey_tensor_register, transport, ctypes.byref(export.managed), options
            )
        except Error:
            forget(released)
            claim.release()
            raise
        self._transport = transport
        self._export: Export | None = export
        self._moved = ""  # why it was deregistered, if not by the program
        self._read_only = export.read_only
        self._remote = RemoteBuffer._at(lib.covey_buffer_handle(buffer))
        self._gpus = gpus_of(export.tensor, self._remote._handle.device)
        self._on_close: Callable[[], object] = lambda: None
        super().__init__(parent, buffer)

    def _live(self) -> int:
        if self._moved:
            raise Error(Status.STALE, self._moved)
        return super()._live()

    def _lose(self, how: str) -> None:
        """Needs the lock."""
        if self._address:
            self._moved = (
                f"the tensor {self._remote.dtype}{list(self._remote.shape)} has left the memory "
                f"that was registered ({how}): register it again, and give peers the new buffer"
            )
            self._discard()

    @contextlib.contextmanager
    def _evict(self, method: str) -> Iterator[None]:
        with lock:
            self._lose(f"by its storage's {method}()")
        yield

    def _is_in_place(self) -> bool:
        """Deregisters it if the tensor has other memory now. Needs the lock."""
        if self._address and self._export:
            if place_of(self._export.tensor) != self._export.place:
                self._lose("it was resized, or its `data` was set")
            elif self._gpus and lib.covey_buffer_check(self._address):
                self._lose("its GPU memory was freed or mapped anew")
        return not self._moved

    def _use(self, *, filling: bool) -> None:
        """Comes before each transfer. Needs the lock."""
        self._is_in_place()
        self._live()
        if filling and self._export:
            mark_changed([self._export.tensor])

    def size(self) -> int:
        """In bytes, from the first element to the end of the last."""
        return self._remote.size()

    def _view(self, offset: int, length: int | None, access: int) -> "View":
        offset = c.unsigned(offset, "the offset")
        if length is None:
            length = max(0, self.size() - offset)
        length, part = c.unsigned(length, "the length"), c.View()
        with lock:
            whole = c.View(self._live(), 0, self.size(), access)
            c.check(lib.covey_view_slice(whole, offset, length, ctypes.byref(part)))
        return View(self, part)

    def to_view(self, offset: int = 0, length: int | None = None) -> "View":
        """A range of bytes to write from."""
        return self._view(offset, length, c.READ)

    def to_mutable_view(self, offset: int = 0, length: int | None = None) -> "View":
        """A range of bytes to read into, or to write from."""
        if self._read_only:
            raise Error(Status.DENIED, "the tensor is read-only, so it has no mutable view")
        return self._view(offset, length, 0)

    def to_remote_buffer(self) -> RemoteBuffer:
        with lock:
            self._use(filling=False)
        return self._remote

    def grant(
        self, peer: int, spans: Iterable[tuple[int, int]], access: Access | None = None
    ) -> "Grant":
        """Lends ranges, each (offset, length) in bytes, to one peer."""
        lent = [c.Span(c.unsigned(at, "an offset"), c.unsigned(n, "a length")) for at, n in spans]
        terms = c.unsigned(peer, "the peer"), c.array(c.Span, lent), len(lent), _access(access)
        with lock:
            self._use(filling=False)
            return Grant(self, c.create(lib.covey_grant_create, self._live(), *terms))

    def _drop(self, timeout: float | None) -> Future[None]:
        duration = c.nanoseconds(timeout)
        with lock:
            on_close, self._on_close = self._on_close, lambda: None
            on_close()
            self._export = None
            return Future(lib.covey_buffer_drop, (self._take(), duration), nothing)

    def _discard(self) -> None:
        self._drop(None)

    @interruptible
    def close(self) -> None:
        """Deregisters the tensor, if it is still registered. On return no byte lands."""
        self._drop(None).wait()


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """A range of registered memory, from Memory.to_view() or Memory.to_mutable_view()."""

    memory: Memory
    _view: Any = dataclasses.field(repr=False)

    def size(self) -> int:
        """In bytes."""
        return int(self._view.bytes)

    def _within(self, transport: int) -> Any:
        """Needs the lock."""
        self.memory._live()
        if self.memory._transport != transport:
            raise Error(Status.INVALID, "the view's memory is registered with another transport")
        return self._view


def check_ends(local: object, remote: object, *, reading: bool) -> None:
    if not isinstance(local, View):
        raise TypeError(
            f"the local end is a {type(local).__name__}, not a View: "
            "use register_tensor(tensor).to_view() or .to_mutable_view()"
        )
    if not isinstance(remote, RemoteBuffer):
        raise TypeError(
            f"the remote end is a {type(remote).__name__}, not a RemoteBuffer: "
            "use the owner's to_remote_buffer()"
        )
    if reading and local._view.access == c.READ:
        raise Error(Status.DENIED, "a read fills its view: use to_mutable_view(), not to_view()")


class Grant(Resource):
    """Ranges that are lent to one peer, from Memory.grant()."""

    def to_remote_buffer(self) -> RemoteBuffer:
        """It takes the memory's own offsets."""
        with lock:
            return RemoteBuffer._at(lib.covey_grant_handle(self._live()))

    def _revoke(self, timeout: float | None) -> Future[None]:
        duration = c.nanoseconds(timeout)
        with lock:
            return Future(lib.covey_grant_revoke, (self._take(), duration), nothing)

    @interruptible
    def revoke_async(self, *, timeout: float | None = None) -> Future[None]:
        """Once this has succeeded, no byte lands through the grant."""
        with lock:
            self._live()
            return self._revoke(timeout)

    revoke = blocking(revoke_async)

    def _discard(self) -> None:
        self._revoke(None)

    @interruptible
    def close(self) -> None:
        """Revokes the grant, if it still stands."""
        self._revoke(None).wait()
