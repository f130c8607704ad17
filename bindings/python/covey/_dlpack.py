"""Borrows a tensor's memory through DLPack."""

import ctypes
import sys
from typing import Any, Protocol

from ._errors import Error, Status
from ._torch import check_plain, is_torch

_READ_ONLY, _COPIED, _PADDED = 1, 2, 4


class Tensor(Protocol):
    """A PyTorch tensor, a NumPy array, or anything else that speaks DLPack."""

    @property
    def __dlpack__(self) -> Any: ...


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_void_p),
        ("strides", ctypes.c_void_p),
        ("byte_offset", ctypes.c_uint64),
    )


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


def _export(tensor: Any) -> object:
    if not hasattr(tensor, "__dlpack__"):
        raise TypeError(f"a {type(tensor).__name__} is no tensor: it has no __dlpack__ method")
    if is_torch(tensor):
        check_plain(tensor)
        # PyTorch exports neither parameters nor tensors that are not on the current GPU.
        with sys.modules["torch"].cuda.device_of(tensor):
            return _ask(tensor.detach())
    masked = sys.modules.get("numpy.ma")
    if masked and masked.is_masked(tensor):
        raise Error(Status.INVALID, "the array's mask is not in its memory: use filled()")
    return _ask(tensor)


def place_of(tensor: Any) -> object:
    """Equal for as long as the tensor is the same view of the same addresses."""
    if is_torch(tensor):
        try:
            address, strides = tensor.data_ptr(), tensor.stride()
            lazily = tensor.is_neg() or tensor.is_conj()
        except (RuntimeError, ValueError):  # check_plain() will say what it is
            return None
        return type(tensor), address, tensor.shape, strides, tensor.dtype, lazily
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        if interface := getattr(tensor, protocol, None):
            return list(map(interface.get, ("data", "shape", "strides", "typestr")))
    return id(tensor)


class Export:
    """Keeps a tensor's memory valid. The capsule stays unconsumed, so it runs the deleter."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.capsule = _export(tensor)
        self.place = place_of(tensor)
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
        if versioned.flags & _PADDED:
            raise Error(
                Status.INVALID,
                "each of the tensor's values is padded to a byte, and Covey's narrow types are "
                "packed: view the tensor as bytes",
            )
        self.read_only = bool(versioned.flags & _READ_ONLY)
        self.managed = _Managed(versioned.tensor)

    @property
    def values_per_element(self) -> int:
        """Above 1 for a packed type, such as PyTorch's float4_e2m1fn_x2."""
        return int(self.managed.tensor.lanes) if self.managed.tensor.bits < 8 else 1
