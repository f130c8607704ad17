"""Borrows a tensor's memory through DLPack."""

import ctypes
import sys
from typing import Any, Protocol

from ._errors import Error, Status

_READ_ONLY, _COPIED = 1, 2


class Tensor(Protocol):
    """A PyTorch tensor, a NumPy array, or anything else that speaks DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


# Only the library looks inside a DLTensor.
_DLTensor = ctypes.c_uint64 * 6


class _Managed(ctypes.Structure):
    _fields_ = (("tensor", _DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


# Prototypes of our own, since every package shares those of ctypes.pythonapi.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _ask(tensor: Tensor) -> object:
    try:
        return tensor.__dlpack__(max_version=(1, 1), copy=False)
    except TypeError:  # a producer from before DLPack 1.0
        return tensor.__dlpack__()


def _export(tensor: Tensor) -> object:
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"a {type(tensor).__name__} is no tensor: it has no __dlpack__ method")
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor):
        # PyTorch exports neither parameters nor tensors that are not on the current GPU.
        with torch.cuda.device_of(tensor):
            return _ask(tensor.detach())
    return _ask(tensor)


class Loan:
    """Keeps a tensor's memory valid. The capsule stays unconsumed, so it runs the deleter."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.capsule = _export(tensor)
        self.read_only = False
        name = _capsule_name(self.capsule)
        address = _capsule_pointer(self.capsule, name)
        if name == b"dltensor":
            self.managed = _Managed(_Managed.from_address(address).tensor)
            return
        if name != b"dltensor_versioned":
            raise Error(Status.INVALID, f"__dlpack__ gave a capsule named {name!r}, not a tensor")
        versioned = _Versioned.from_address(address)
        if versioned.major != 1:
            raise Error(Status.INCOMPATIBLE, f"the tensor is of DLPack {versioned.major}, not 1")
        if versioned.flags & _COPIED:
            raise Error(Status.INVALID, "__dlpack__ gave a copy, so writes would miss the tensor")
        self.read_only = bool(versioned.flags & _READ_ONLY)
        self.managed = _Managed(versioned.tensor)
