"""Finds the CUDA stream that work has to follow."""

import sys
from collections.abc import Collection
from typing import Any, NamedTuple, TypeAlias

from ._native import HOST, check, lib, unsigned
from ._torch import is_torch

# A CUstream's address, a PyTorch or CuPy stream, or None for the current stream.
Stream: TypeAlias = Any

_LEGACY = 1
_NO_STREAM = 3


class Gpu(NamedTuple):
    """A covey_device, and the library whose current stream orders a tensor on it."""

    device: int
    library: str

    def current_stream(self) -> int:
        if self.library == "torch":
            return _address(sys.modules["torch"].cuda.current_stream(self.device - 1))
        if self.library == "cupy":
            return _address(sys.modules["cupy"].cuda.get_current_stream(self.device - 1))
        return _LEGACY

    def wait(self) -> None:
        check(lib.covey_cuda_stream_wait(self.device, self.current_stream()))


def gpus_of(tensor: Any, device: int) -> frozenset[Gpu]:
    if device == HOST:
        # A copy with `non_blocking` may still be filling or reading pinned memory.
        cuda = sys.modules["torch"].cuda if is_torch(tensor) else None
        pinned = cuda and cuda.is_initialized() and tensor.is_pinned()
        return frozenset([Gpu(cuda.current_device() + 1, "torch")] if cuda and pinned else [])
    packages = {kind.__module__.partition(".")[0] for kind in type(tensor).__mro__}
    return frozenset([Gpu(device, next(iter(packages & {"torch", "cupy"}), ""))])


def _address(stream: Stream) -> int:
    address: Any = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    return unsigned(address, "the stream") or _LEGACY


def after(stream: Stream, gpus: Collection[Gpu]) -> int:
    """The `after_stream` option. That names one stream, so several are waited for here."""
    if stream is not None:
        return _address(stream)
    if len(gpus) == 1:
        return next(iter(gpus)).current_stream()
    for gpu in gpus:
        gpu.wait()
    return _NO_STREAM
