"""The memory of this process that a buffer or a transfer uses."""

import ctypes
from typing import Any, TypeAlias

from .._dlpack import Export, Tensor
from .._errors import Error
from .._torch import is_torch

LocalMemory: TypeAlias = Tensor | memoryview

_GIVE_A_COPY = "give a contiguous copy, and copy back whatever a transfer puts there"


class _Buffer(ctypes.Structure):
    """A Py_buffer, of which only the address is read."""

    _fields_ = (("data", ctypes.c_void_p), ("rest", ctypes.c_void_p * 10))


_get_buffer = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int)(
    ("PyObject_GetBuffer", ctypes.pythonapi)
)
_release_buffer = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyBuffer_Release", ctypes.pythonapi))


class Local:
    """Contiguous bytes, which stay valid for as long as this is kept."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self.exports: list[Export] = []
        if not hasattr(data, "__dlpack__") or hasattr(data, "__array_interface__"):
            self._of_buffer(data)
            return
        try:
            export = Export(data)
        except Error as error:
            raise ValueError(error.message) from None
        tensor = export.managed.tensor
        numbers = ctypes.c_int64 * tensor.ndim
        shape = list(numbers.from_address(tensor.shape)) if tensor.ndim else []
        strides = list(numbers.from_address(tensor.strides)) if tensor.strides else None
        count = 1
        for dimension in reversed(range(tensor.ndim)):
            if strides and shape[dimension] > 1 and strides[dimension] != count and all(shape):
                raise ValueError(f"the tensor is not contiguous: {_GIVE_A_COPY}")
            count *= shape[dimension]
        self.exports = [export]
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.size: int = (count * tensor.bits * tensor.lanes + 7) // 8
        self.read_only = export.read_only

    def _of_buffer(self, data: Any) -> None:
        try:
            self._view = view = memoryview(data)  # our own, so the program may release its view
        except TypeError:
            kind = type(data).__name__
            raise TypeError(f"a {kind} is not memory: give a tensor or a memoryview") from None
        if not view.c_contiguous:
            raise ValueError(f"the memory is not contiguous: {_GIVE_A_COPY}")
        if getattr(getattr(view.obj, "dtype", None), "hasobject", False):
            raise ValueError("the array holds Python objects, whose bytes cannot be moved")
        buffer = _Buffer()
        _get_buffer(view, ctypes.byref(buffer), 0)
        self.address, self.size, self.read_only = buffer.data or 0, view.nbytes, view.readonly
        _release_buffer(ctypes.byref(buffer))

    def now(self) -> "Local":
        """The same object's memory, which PyTorch may have moved since."""
        return Local(self.data) if is_torch(self.data) else self
