"""What can be registered, and how long it lives."""

import ctypes
import gc
import threading
import weakref
from typing import Any

import numpy as np
import pytest
from covey import Range, Status, Transport, _dlpack
from peers import PATIENCE, fails


class Relabelled:
    """A producer from before DLPack 1.0, with a type code that NumPy lacks."""

    def __init__(self, array: Any, code: int) -> None:
        self.array, self.code = array, code

    def __dlpack__(self) -> object:
        capsule = self.array.__dlpack__()
        code_at = _dlpack._capsule_pointer(capsule, b"dltensor") + 20
        ctypes.c_uint8.from_address(code_at).value = self.code
        return capsule


@pytest.mark.parametrize(
    ("name", "dtype", "code"),
    [
        ("BOOL", np.bool_, None),
        ("I64", np.int64, None),
        ("F16", np.float16, None),
        ("C64", np.complex64, None),
        ("BF16", np.uint16, 4),
        ("F8_E4M3", np.uint8, 10),
        ("F8_E5M2", np.uint8, 12),
    ],
)
def test_dtypes(
    transport: Transport, other: Transport, name: str, dtype: Any, code: int | None
) -> None:
    sent, landed = np.arange(6).astype(dtype), np.zeros(6, dtype)
    source, target = (Relabelled(array, code) if code else array for array in (sent, landed))
    remote = other.register_tensor(target).to_remote_buffer()
    assert remote.dtype == name
    transport.write(transport.register_tensor(source).to_view(), remote)
    assert np.array_equal(landed, sent)


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(transport: Transport, other: Transport, shape: Any) -> None:
    landed = np.zeros(shape)
    remote = other.register_tensor(landed).to_remote_buffer()
    transport.write(transport.register_tensor(np.ones(shape)).to_view(), remote)
    assert remote.shape == shape and landed.all()


def test_a_read_only_array_is_only_a_source(transport: Transport, other: Transport) -> None:
    constant, landed = np.frombuffer(b"constant", np.uint8), np.zeros(8, np.uint8)
    with fails(Status.DENIED, "read-only"):
        transport.register_tensor(constant, access="rw")
    memory, target = transport.register_tensor(constant), other.register_tensor(landed)
    with fails(Status.DENIED):
        other.write(target.to_view(), memory.to_remote_buffer())
    with fails(Status.DENIED, "read-only"):
        memory.to_mutable_view()
    transport.write(memory.to_view(), target.to_remote_buffer())
    assert landed.tobytes() == b"constant"


def test_a_strided_tensor_has_to_be_asked_for(transport: Transport) -> None:
    columns = np.zeros((4, 8), np.uint8)[:, :2]
    with fails(Status.INVALID, "not contiguous"):
        transport.register_tensor(columns)
    remote = transport.register_tensor(columns, strided=True).to_remote_buffer()
    assert (remote.strides, remote.size()) == ((8, 1), 26)
    with pytest.raises(TypeError, match="no tensor"):
        transport.register_tensor([1, 2])  # type: ignore[arg-type]


@pytest.mark.parametrize("ending", ["deregister", "close"])
def test_a_tensor_lives_while_it_is_registered(transport: Transport, ending: str) -> None:
    array, freed = np.zeros(1024), threading.Event()
    weakref.finalize(array, freed.set)
    alive = weakref.ref(array)
    transport.register_tensor(array)
    del array
    gc.collect()
    assert not freed.is_set()
    if ending == "close":
        transport.close()
    else:
        transport.deregister_tensor(alive())  # type: ignore[arg-type]
    assert freed.wait(PATIENCE)


def test_deregistering_is_final(transport: Transport, other: Transport) -> None:
    array = np.zeros(4)
    memory, source = other.register_tensor(array), transport.register_tensor(np.ones(4)).to_view()
    view, remote = memory.to_view(), memory.to_remote_buffer()
    with fails(Status.INVALID, "already"):
        other.register_tensor(array)
    other.deregister_tensor(array)
    with fails(Status.NOT_FOUND):
        other.deregister_tensor(memory)
    with fails(Status.STALE):
        transport.write(source, remote)
    with fails(Status.STALE):
        other.write(view, source.memory.to_remote_buffer())
    assert not array.any()
    transport.write(source, other.register_tensor(array).to_remote_buffer())
    assert array.all()


class Padded:
    """Four-bit floats, one in each byte."""

    def __dlpack__(self, **options: Any) -> object:
        capsule = np.zeros(64, np.uint8).__dlpack__(**options)
        address = _dlpack._capsule_pointer(capsule, b"dltensor_versioned")
        versioned = _dlpack._Versioned.from_address(address)
        versioned.tensor.code, versioned.tensor.bits, versioned.flags = 17, 4, 4
        return capsule


def test_values_that_are_not_the_bytes_are_refused(transport: Transport) -> None:
    with fails(Status.INVALID, "padded"):
        transport.register_tensor(Padded())
    with fails(Status.INVALID, "mask"):
        transport.register_tensor(np.ma.masked_less(np.arange(4), 2))


def test_an_array_that_was_resized_is_not_used(transport: Transport, other: Transport) -> None:
    array, landing = np.ones(4), np.zeros(4)
    view = transport.register_tensor(array).to_view()
    remote = other.register_tensor(landing).to_remote_buffer()
    plan = transport.plan("write", [Range(view, remote)])
    array.resize(1 << 20, refcheck=False)
    with fails(Status.STALE, "register it again"):
        plan.run()
    with fails(Status.STALE, "register it again"):
        transport.write(view, remote)
    assert not landing.any()
    transport.write(transport.register_tensor(array).to_view(0, 32), remote)
    assert landing.all()
