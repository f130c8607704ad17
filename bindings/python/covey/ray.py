"""A tensor transport for Ray's actors, named "covey". See docs/frameworks.md.

Importing this registers it. A result's tensors stay where they are, registered for reading, until
Ray frees the object; whoever is given its reference reads them from there.
"""

import contextlib
import dataclasses
import math
import threading
from typing import Any

import ray
import torch

from ._errors import Error, Status
from ._future import Future
from ._memory import Memory, RemoteBuffer
from ._plugins import Framework, own_address
from ._transport import Transport

RAY = Framework("ray", tested="2.61.0")

with RAY.importing():
    from ray.experimental import register_tensor_transport
    from ray.experimental.rdt.tensor_transport_manager import (
        CommunicatorMetadata,
        TensorTransportManager,
        TensorTransportMetadata,
    )


@dataclasses.dataclass
class _Offer(TensorTransportMetadata):
    bound: bytes = dataclasses.field(default=b"", repr=False)  # it holds the owner's secret
    buffers: list[RemoteBuffer | None] = dataclasses.field(default_factory=list)  # None if empty


def _bytes_of(tensor: Any) -> Any:
    """A view if the tensor is contiguous, and otherwise a copy."""
    if tensor.layout is not torch.strided:
        raise Error(Status.INVALID, f"a tensor's layout is {tensor.layout}: send its to_dense()")
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8)


class CoveyTransport(TensorTransportManager):
    def __init__(self) -> None:
        self._lock = threading.Lock()  # Ray calls from several threads
        self._made: Transport | None = None
        self._offered: dict[str, list[Memory]] = {}  # by object
        self._reads: dict[str, list[Future[Any]]] = {}

    def _transport(self) -> Transport:
        with self._lock:
            self._made = self._made or Transport(bind=own_address(ray.util.get_node_ip_address()))
            return self._made

    def tensor_transport_backend(self) -> str:
        return "COVEY"

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> Any:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> _Offer:
        devices = {tensor.device.type for tensor in rdt_object}
        if len(devices) > 1:
            raise Error(Status.INVALID, f"Ray needs an object's tensors on one device: {devices}")
        for gpu in {tensor.device for tensor in rdt_object if tensor.is_cuda}:
            torch.cuda.synchronize(gpu)  # the method may have used any stream
        transport = self._transport()
        forms = [(tensor.shape, tensor.dtype) for tensor in rdt_object]
        offer = _Offer(forms, next(iter(devices), None), transport.bind())
        offered = self._offered.setdefault(obj_id, [])
        for tensor in rdt_object:
            if tensor.numel():
                offered.append(transport.register_tensor(_bytes_of(tensor), access="r"))
            offer.buffers.append(offered[-1].to_remote_buffer() if tensor.numel() else None)
        return offer

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: _Offer,
        communicator_metadata: Any,
        target_buffers: list[Any] | None = None,
    ) -> list[Any]:
        offer, transport = tensor_transport_metadata, self._transport()
        tensors = target_buffers or [
            torch.empty(shape, dtype=kind, device=offer.tensor_device)
            for shape, kind in offer.tensor_meta
        ]
        transport.connect(offer.bound)
        reads: list[Future[Any]] = []
        self._reads[obj_id], landings = reads, []
        try:
            for tensor, remote in zip(tensors, offer.buffers, strict=True):
                if remote:
                    flat = _bytes_of(tensor)
                    memory = transport.register_tensor(flat)
                    landings.append((tensor, flat, memory))
                    reads.append(transport.read_async(memory.to_mutable_view(), remote))
            for read in reads:
                read.wait()
        finally:
            self._reads.pop(obj_id, None)
            for _, _, memory in landings:
                transport.deregister_tensor(memory, timeout=math.inf)
        for tensor, flat, _ in landings:
            if flat.data_ptr() != tensor.data_ptr():  # a target that is lazily negated, say
                tensor.detach().copy_(flat.view(tensor.dtype).view(tensor.shape))
        return tensors

    def send_multiple_tensors(
        self, tensors: list[Any], tensor_transport_metadata: Any, communicator_metadata: Any
    ) -> None:
        raise RAY.unknown("it asks a one-sided transport to send")

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Any, tensors: list[Any]) -> None:
        for memory in self._offered.pop(obj_id, ()):
            with contextlib.suppress(Error):  # it went when its storage was resized
                self._transport().deregister_tensor_async(memory)

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        for read in list(self._reads.get(obj_id, ())):
            read.cancel()


RAY.check(CoveyTransport)
register_tensor_transport("COVEY", ["cpu", "cuda"], CoveyTransport, torch.Tensor)
