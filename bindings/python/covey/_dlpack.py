"""Borrows a tensor's memory through DLPack."""

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

from ._errors import Error, Status
from ._torch import check_plain, is_torch, torch_tensors

_READ_ONLY, _COPIED, _PADDED = 1, 2, 4
_CUDA, _CUDA_MANAGED = 2, 13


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


_DTYPE, _DEVICE = operator.attrgetter("dtype"), operator.attrgetter("device")


def describes_memory(tensor: Any) -> bool:
    """Whether its address and form say all that DLPack would."""
    return is_torch(tensor) or type(tensor) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _torch_addresses(tensors: Sequence[Any]) -> list[int]:
    return list(map(sys.modules["torch"].Tensor.data_ptr, tensors))


def _torch_forms(tensors: Sequence[Any]) -> Iterator[Hashable]:
    kind = sys.modules["torch"].Tensor
    questions = (type, kind.size, kind.stride, _DTYPE, _DEVICE, kind.is_neg, kind.is_conj)
    return zip(*(map(question, tensors) for question in questions), strict=True)


def place_of(tensor: Any) -> tuple[int, Hashable]:
    """Its address and its form, which stay equal while it is the same view of the same memory.

    Two tensors have one form only if DLPack would describe them alike, but for their addresses.
    """
    if is_torch(tensor):
        try:
            return tensor.data_ptr(), next(_torch_forms([tensor]))
        except (RuntimeError, ValueError):  # check_plain() will say what it is
            return 0, id(tensor)
    for protocol in ("__cuda_array_interface__", "__array_interface__"):
        if interface := getattr(tensor, protocol, None):
            address, read_only = interface["data"]
            layout = tuple(interface["shape"]), tuple(interface.get("strides") or ())
            unshared = None if describes_memory(tensor) else address
            kind: Any = type(tensor)
            return address, (kind, *layout, interface["typestr"], read_only, unshared)
    return 0, id(tensor)


def addresses_of(tensors: Sequence[Any]) -> list[int]:
    """As place_of() gives them, but quickly."""
    if torch_tensors(tensors) is tensors:
        with contextlib.suppress(RuntimeError, ValueError):
            return _torch_addresses(tensors)
    return [place_of(tensor)[0] for tensor in tensors]


def forms_of(tensors: Sequence[Any]) -> list[Hashable]:
    """Likewise. Equal forms are one object."""
    known: dict[Hashable, Hashable] = {}
    if torch_tensors(tensors) is tensors:
        with contextlib.suppress(RuntimeError, ValueError):
            return list(map(known.setdefault, *itertools.tee(_torch_forms(tensors))))
    return [known.setdefault(form, form) for _, form in map(place_of, tensors)]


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

    @functools.cached_property
    def on_gpu(self) -> bool:
        return self.managed.tensor.device[0] in (_CUDA, _CUDA_MANAGED)

    @property
    def values_per_element(self) -> int:
        """Above 1 for a packed type, such as PyTorch's float4_e2m1fn_x2."""
        return int(self.managed.tensor.lanes) if self.managed.tensor.bits < 8 else 1
