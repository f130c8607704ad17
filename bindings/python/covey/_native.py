"""The C library's structs and functions. tests/test_package.py holds them to the headers."""

import contextlib
import ctypes
import importlib.resources
import numbers
import operator
import os
import signal
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_uint8, c_uint32, c_uint64
from ctypes import c_void_p as pointer
from typing import Any

from ._errors import Error, Status

READ, WRITE = 1, 2
HOST = 0
DELTA_AUTO, DELTA_ALWAYS, DELTA_NEVER = 0, 1, 2
SUM, MIN, MAX, MEAN = 1, 2, 3, 4
MAX_DIMS = 8
SECRET_BYTES, BIND_BYTES, HANDLE_BYTES, PAYLOAD_BYTES = 32, 256, 320, 64
FOREVER = 2**63 - 1

STRUCTS: dict[str, Any] = {}


def _struct(c_name: str, /, **fields: Any) -> Any:
    STRUCTS[c_name] = type(c_name, (ctypes.Structure,), {"_fields_": list(fields.items())})
    return STRUCTS[c_name]


Dims = c_int64 * MAX_DIMS
Layout = _struct("covey_layout", dtype=c_int32, dims=c_uint32, shape=Dims, strides=Dims)
Handle = _struct(
    "covey_handle",
    owner=c_uint64,
    host=c_uint8 * 16,
    port=c_uint32,
    access=c_uint32,
    id=c_uint64,
    generation=c_uint64,
    bytes=c_uint64,
    device=c_int32,
    layout=Layout,
)
TransportOptions = _struct(
    "covey_transport_options",
    size=c_size_t,
    bind=c_char_p,
    advertise=c_char_p,
    secret=c_char_p,
    backend=c_char_p,
    ptracer=c_int32,
)
BufferOptions = _struct(
    "covey_buffer_options",
    size=c_size_t,
    device=c_int32,
    access=c_uint32,
    layout=pointer,
    release=pointer,
    release_arg=pointer,
    grants_only=c_bool,
)
Span = _struct("covey_span", offset=c_uint64, bytes=c_uint64)
View = _struct("covey_view", buffer=pointer, offset=c_uint64, bytes=c_uint64, access=c_uint32)
Notification = _struct(
    "covey_notification",
    tag=c_uint64,
    sender=c_uint64,
    length=c_uint32,
    payload=c_uint8 * PAYLOAD_BYTES,
)
TransferOptions = _struct(
    "covey_transfer_options",
    size=c_size_t,
    timeout=c_int64,
    backend=c_char_p,
    notify=ctypes.POINTER(Notification),
    after_stream=pointer,
    after_event=pointer,
)
Stride = _struct("covey_stride", count=c_uint64, local=c_uint64, remote=c_uint64)
Range = _struct(
    "covey_range",
    local=View,
    remote=ctypes.POINTER(Handle),
    offset=c_uint64,
    strides=ctypes.POINTER(Stride),
    stride_count=c_size_t,
)
Pages = _struct(
    "covey_pages",
    local=View,
    remote=ctypes.POINTER(Handle),
    offset=c_uint64,
    page_bytes=c_uint64,
    local_stride=c_uint64,
    remote_stride=c_uint64,
)
Extent = _struct("covey_extent", data=pointer, bytes=c_uint64)
Ticket = _struct(
    "covey_ticket",
    memory=Handle,
    stamps=Handle,
    offset=c_uint64,
    bytes=c_uint64,
    slot=c_uint64,
    stamp=c_uint64,
    tag=c_uint64,
)
SnapshotOptions = _struct("covey_snapshot_options", size=c_size_t, readers=c_size_t, stream=pointer)
Block = _struct(
    "covey_block",
    name=c_char_p,
    layout=Layout,
    whole=Dims,
    start=Dims,
    data=pointer,
    buffer=pointer,
)
TensorsOptions = _struct(
    "covey_tensors_options",
    size=c_size_t,
    device=c_int32,
    access=c_uint32,
    metadata=pointer,
    release=pointer,
    release_arg=pointer,
)
Ref = _struct("covey_ref", process=c_uint64, actor=c_uint64, host=c_uint8 * 16, port=c_uint32)
JoinOptions = _struct("covey_join_options", size=c_size_t, address=c_char_p, secret_file=c_char_p)
HubAddress = _struct("covey_hub_address", address=c_char_p, name=c_char_p)
PublisherOptions = _struct(
    "covey_publisher_options",
    size=c_size_t,
    rank=c_size_t,
    ranks=c_size_t,
    model=c_char_p,
    reconnect=ctypes.POINTER(HubAddress),
    delta=c_int32,
)
SubscriberOptions = _struct(
    "covey_subscriber_options",
    size=c_size_t,
    group=c_char_p,
    rank=c_size_t,
    ranks=c_size_t,
    spare=pointer,
    backend=c_char_p,
    model=c_char_p,
    reconnect=ctypes.POINTER(HubAddress),
    delta=c_int32,
)
SyncOptions = _struct(
    "covey_sync_options",
    size=c_size_t,
    timeout=c_int64,
    after_stream=pointer,
    after_event=pointer,
    subscribers=c_size_t,
    keep=c_bool,
)
Report = _struct(
    "covey_weights_report",
    size=c_size_t,
    holders=c_size_t,
    missed=c_size_t,
    bytes=c_uint64,
    time=c_int64,
    backend=c_char_p,
    relayed=c_bool,
    delta=c_bool,
)
GroupOptions = _struct(
    "covey_group_options",
    size=c_size_t,
    along=c_char_p,
    name=c_char_p,
    survivors=c_bool,
    device=c_int32,
    backend=c_char_p,
    timeout=c_int64,
)
CollectiveOptions = _struct(
    "covey_collective_options",
    size=c_size_t,
    timeout=c_int64,
    after_stream=pointer,
    after_event=pointer,
)
MessageBase = c_uint64 * 3
BlockMessage = _struct(
    "Covey__Block",
    base=MessageBase,
    name=c_char_p,
    dtype=c_int32,
    n_shape=c_size_t,
    shape=ctypes.POINTER(c_int64),
    n_whole=c_size_t,
    whole=ctypes.POINTER(c_int64),
    n_start=c_size_t,
    start=pointer,
    n_strides=c_size_t,
    strides=pointer,
    buffer=c_uint32,
    offset=c_uint64,
)
TensorsMessage = _struct(
    "Covey__Tensors",
    base=MessageBase,
    n_buffers=c_size_t,
    buffers=pointer,
    n_blocks=c_size_t,
    blocks=ctypes.POINTER(pointer),
    n_metadata=c_size_t,
    metadata=pointer,
)

status, duration, text = c_int32, c_int64, c_char_p
_REDUCING = pointer, pointer, pointer, c_uint64, c_int32, c_int32, pointer

# Each function's result, then its parameters.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "covey_error": (text,),
    "covey_version": (text,),
    "covey_dtype_name": (text, c_int32),
    "covey_layout_bytes": (status, pointer, pointer),
    "covey_wait_for": (status, pointer, duration),
    "covey_future_result": (status, pointer, c_size_t),
    "covey_future_cancel": (None, pointer),
    "covey_future_retain": (pointer, pointer),
    "covey_future_release": (None, pointer),
    "covey_future_join": (pointer, pointer, c_size_t),
    "covey_future_watch": (status, pointer, pointer, pointer),
    "covey_future_reply": (pointer, pointer, c_size_t, pointer),
    "covey_transport_create": (status, pointer, pointer),
    "covey_transport_destroy": (None, pointer),
    "covey_transport_id": (c_uint64, pointer),
    "covey_transport_bind": (status, pointer, pointer, pointer),
    "covey_transport_connect": (pointer, pointer, pointer, c_size_t, duration, pointer),
    "covey_transport_connected": (c_bool, pointer, c_uint64),
    "covey_tensor_register": (status, pointer, pointer, pointer, pointer),
    "covey_buffer_register": (status, pointer, pointer, c_uint64, pointer, pointer),
    "covey_buffer_disown": (None, pointer),
    "covey_buffer_check": (status, pointer),
    "covey_buffer_handle": (pointer, pointer),
    "covey_buffer_drop": (pointer, pointer, duration),
    "covey_view_slice": (status, View, c_uint64, c_uint64, pointer),
    "covey_handle_to_bytes": (status, pointer, pointer, pointer),
    "covey_handle_from_bytes": (status, pointer, c_size_t, pointer),
    "covey_grant_create": (status, pointer, c_uint64, pointer, c_size_t, c_uint32, pointer),
    "covey_grant_handle": (pointer, pointer),
    "covey_grant_revoke": (pointer, pointer, duration),
    "covey_write": (pointer, View, pointer, c_uint64, pointer),
    "covey_read": (pointer, View, pointer, c_uint64, pointer),
    "covey_transfer_backend": (text, pointer, c_size_t),
    "covey_transfer_path": (text, pointer, c_size_t),
    "covey_wait_for_write": (pointer, pointer, c_uint64, c_size_t, pointer, c_size_t, duration),
    "covey_future_notification": (pointer, pointer, c_size_t),
    "covey_notifications_discard": (c_size_t, pointer, c_uint64),
    "covey_notifications_keep": (None, pointer, c_uint64),
    "covey_notifications_return": (status, pointer),
    "covey_plan_create": (status, pointer, c_uint32, pointer, c_size_t, pointer),
    "covey_plan_create_paged": (status, pointer, c_uint32, pointer, c_size_t, pointer),
    "covey_plan_destroy": (None, pointer),
    "covey_plan_peer_count": (c_size_t, pointer),
    "covey_plan_peer": (c_uint64, pointer, c_size_t),
    "covey_plan_prepare": (pointer, pointer, pointer),
    "covey_plan_run": (pointer, pointer, pointer),
    "covey_plan_run_some": (pointer, pointer, pointer, c_size_t, pointer),
    "covey_plan_run_pages": (pointer, pointer, pointer, pointer, c_size_t, pointer),
    "covey_snapshot_pool_create": (status, pointer, pointer),
    "covey_snapshot_pool_destroy": (None, pointer),
    "covey_snapshot_pool_usage": (None, pointer, pointer, pointer),
    "covey_snapshot_pool_window": (c_uint64, pointer),
    "covey_snapshot_take": (pointer, pointer, pointer, c_size_t, pointer, pointer),
    "covey_snapshot_fetch": (pointer, pointer, pointer, pointer, c_size_t, pointer),
    "covey_snapshot_transfer": (pointer, pointer),
    "covey_snapshot_release": (pointer, pointer, pointer),
    "covey_cuda_device_count": (status, pointer),
    "covey_cuda_stream_wait": (status, c_int32, pointer),
    "covey_runtime_create": (status, pointer, pointer),
    "covey_runtime_destroy": (None, pointer),
    "covey_runtime_root": (pointer, pointer),
    "covey_runtime_join": (status, pointer, pointer, pointer),
    "covey_transport_of": (status, pointer, pointer),
    "covey_self": (Ref, pointer),
    "covey_stop": (pointer, pointer, Ref),
    "covey_act_for": (pointer, pointer),
    "covey_listen": (status, pointer, text, pointer),
    "covey_publish": (status, pointer, text, Ref),
    "covey_connect": (pointer, pointer, text, duration),
    "covey_lookup": (pointer, pointer, Ref, text, duration),
    "covey_ref_from_message": (Ref, pointer),
    "covey_block_from_tensor": (status, pointer, pointer),
    "covey_tensors_create": (status, pointer, pointer, c_size_t, pointer, pointer),
    "covey_tensors_disown": (None, pointer),
    "covey_tensors_block": (pointer, pointer, c_size_t),
    "covey_tensors_drop": (pointer, pointer, duration),
    "covey_tensors_release": (None, pointer),
    "covey_weights_hub_spawn": (status, pointer, pointer),
    "covey_weights_catalog": (pointer, pointer, Ref, text, duration),
    "covey_weights_publisher": (status, pointer, Ref, pointer, pointer, pointer),
    "covey_weights_subscriber": (status, pointer, Ref, pointer, pointer, pointer),
    "covey_weights_replace": (pointer, pointer, pointer, pointer),
    "covey_weights_close": (pointer, pointer),
    "covey_weights_publish": (pointer, pointer, c_uint64, pointer),
    "covey_weights_roll_back": (pointer, pointer, c_uint64, pointer),
    "covey_weights_withdraw": (None, pointer),
    "covey_weights_update": (pointer, pointer, c_uint64, pointer),
    "covey_weights_update_result": (status, pointer, pointer),
    "covey_weights_current": (pointer, pointer, pointer),
    "covey_weights_verify": (pointer, pointer, pointer),
    "covey_weights_untaken": (c_size_t, pointer, pointer, c_size_t),
    "covey_weights_last": (status, pointer, pointer),
    "covey_group_join": (pointer, pointer, pointer, pointer),
    "covey_group_close": (pointer, pointer),
    "covey_group_abort": (None, pointer, status, text),
    "covey_group_rank": (c_size_t, pointer),
    "covey_group_size": (c_size_t, pointer),
    "covey_group_mesh_rank": (c_size_t, pointer, c_size_t),
    "covey_group_barrier": (pointer, pointer, pointer),
    "covey_group_broadcast": (pointer, pointer, pointer, c_uint64, c_size_t, pointer),
    "covey_group_all_gather": (pointer, pointer, pointer, pointer, c_uint64, pointer),
    "covey_group_all_to_all": (pointer, pointer, pointer, pointer, c_uint64, pointer),
    "covey_group_all_reduce": (pointer, *_REDUCING),
    "covey_group_reduce_scatter": (pointer, *_REDUCING),
    "covey_group_catch_up": (pointer, pointer, pointer, pointer, c_size_t, pointer),
}


lib = ctypes.CDLL(str(importlib.resources.files("covey") / "lib" / "libcovey.so"))
for _name, (_result, *_parameters) in FUNCTIONS.items():
    getattr(lib, _name).restype = _result
    getattr(lib, _name).argtypes = _parameters
lib.covey_python_take.restype = pointer
lib.covey_python_abandon.restype = None
lib.covey_python_abandon.argtypes = [pointer]


def failure(code: int) -> Error:
    """This thread's latest failure."""
    return Error(Status(code), decode(lib.covey_error()))


def check(code: int) -> None:
    if code:
        raise failure(code)


def create(function: Any, *arguments: Any) -> int:
    """Calls a function whose last parameter gets a new object."""
    made = pointer()
    check(function(*arguments, ctypes.byref(made)))
    assert made.value
    return made.value


@contextlib.contextmanager
def signals_blocked() -> Iterator[None]:
    """The threads of a runtime or transport made within this take no signal.

    They run no Python, and a signal that one of them took would interrupt none of Python's waits.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def options(struct: Any, **fields: Any) -> Any:
    return ctypes.byref(struct(size=ctypes.sizeof(struct), **fields))


def array(element: Any, values: list[Any]) -> Any:
    return (element * len(values))(*values)


def copy(struct: Any, address: int) -> Any:
    return struct.from_buffer_copy(struct.from_address(address))


def unsigned(value: int, name: str, bits: int = 64) -> int:
    """ctypes would silently wrap a number that does not fit."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} is a {type(value).__name__}, not an integer") from None
    if not 0 <= number < 1 << bits:
        raise Error(Status.INVALID, f"{name} is {number}; it must be from 0 to 2**{bits} - 1")
    return number


def binary(value: bytes, name: str) -> bytes:
    """bytes() alone would take a number as a length."""
    try:
        return bytes(memoryview(value))
    except TypeError:
        raise TypeError(f"{name} is a {type(value).__name__}, not bytes") from None


def nanoseconds(timeout: float | None) -> int:
    """None is the library's default, which it spells 0; so no other timeout may become 0."""
    if timeout is None:
        return 0
    if not isinstance(timeout, numbers.Real) or not timeout >= 0:
        raise Error(Status.INVALID, f"the timeout is {timeout!r}; give seconds, math.inf or None")
    return max(1, int(min(timeout * 1e9, FOREVER)))


def encode(value: str | os.PathLike[str] | None) -> bytes | None:
    if value is None:
        return None
    encoded = os.fsencode(value)
    if b"\0" in encoded:
        raise Error(Status.INVALID, f"{value!r} has a NUL character")
    return encoded


def decode(value: bytes | None) -> str:
    return (value or b"").decode(errors="replace")
