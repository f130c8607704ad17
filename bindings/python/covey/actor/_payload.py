"""Turns the values of messages into bytes, and back.

A value with no tensor in it is a plain pickle, for which _tensors.py is not even imported.
"""

from __future__ import annotations

import functools
import io
import pickle
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._outbox import Key
    from ._retention import Retention
    from ._tensors import Arrival

# Starts a payload that is more than a pickle, since a pickle starts with 0x80.
CARRIES = b"T"

# Stands for a tensor in a pickle. It goes out of band, so loads() is told what to put in its place.
PLACE = bytearray(1)

SIMPLE = frozenset([type(None), bool, int, float, str, bytes])
_CARRIED_NAMES = frozenset(["Tensor", "ndarray", "Future"])

# Making a pickler takes longer than a small message does, so those that stayed small are kept.
_SPARE_BYTES = 4096
_spares: list[tuple[Any, io.BytesIO]] = []


class NoRoomInTime(Exception):
    """The receiver still had too much to fetch when the call's deadline came."""


@functools.cache
def tensors() -> Any:
    from . import _tensors

    return _tensors


def _stays_in_band(buffer: pickle.PickleBuffer) -> bool:
    return memoryview(buffer).obj is not PLACE


class _Pickler(pickle.Pickler):
    carried: list[Any]
    forwards: bool

    def reducer_override(self, value: Any) -> Any:
        if type(value).__name__ in _CARRIED_NAMES:
            return tensors().take_out(value, self.carried, self.forwards)
        return NotImplemented


@functools.cache
def _cloud_pickler() -> Any:
    """Only where it must be, since it is slow to import and to run."""
    import cloudpickle

    def reducer_override(self: Any, value: Any) -> Any:
        reduced = _Pickler.reducer_override(self, value)
        by_cloudpickle = cloudpickle.Pickler.reducer_override
        return by_cloudpickle(self, value) if reduced is NotImplemented else reduced

    return type("CloudPickler", (cloudpickle.Pickler,), {"reducer_override": reducer_override})


def _dump(kind: Any, value: object, forwards: bool) -> tuple[bytes, list[Any]]:
    try:
        pickler, file = (_spares if kind is _Pickler else []).pop()
    except IndexError:
        file = io.BytesIO()
        pickler = kind(file, 5, buffer_callback=_stays_in_band)
    carried: list[Any] = []
    pickler.carried, pickler.forwards = carried, forwards
    pickler.dump(value)
    data = file.getvalue()
    if kind is _Pickler and len(data) <= _SPARE_BYTES and not carried:
        pickler.clear_memo()
        file.seek(file.truncate(0))
        _spares.append((pickler, file))
    return data, carried


def encode(
    value: object,
    readers: int = 0,
    key: Key | None = None,
    timeout: float | None = None,
    forwards: bool = False,
) -> tuple[bytes, Retention | None]:
    """Gives the bytes, and what must be kept until `readers` receivers have decoded them.

    With no `readers` it is kept until it is released. With a `key`, this waits up to `timeout`
    while that receiver has too much left to fetch. With `forwards`, calls' futures may be sent.
    """
    if type(value) in SIMPLE:
        return pickle.dumps(value, 5), None
    try:
        data, carried = _dump(_Pickler, value, forwards)
    except (pickle.PicklingError, AttributeError, TypeError):
        data, carried = b"", []
    # The receiver's __main__ is another module, so what is defined there must go by value.
    if not data or b"__main__" in data:
        data, carried = _dump(_cloud_pickler(), value, forwards)
    return tensors().pack(data, carried, readers, key, timeout) if carried else (data, None)


def encode_whole(value: object) -> bytes:
    """For bytes that are kept or passed on, and so must have their tensors inside."""
    import cloudpickle

    return bytes(cloudpickle.dumps(value, 5))


def begin(data: bytes, releases: bool = True) -> Arrival | None:
    """Starts to fetch the payload's tensors, if it has any."""
    return tensors().Arrival(data, releases) if data[:1] == CARRIES else None


def decode(data: bytes | Arrival) -> Any:
    """Blocks until the tensors have come."""
    if not isinstance(data, bytes):
        return data.value()
    return tensors().Arrival(data, True).value() if data[:1] == CARRIES else pickle.loads(data)
