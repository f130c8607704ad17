"""One-sided reads and writes of memory that an actor has registered. See docs/python-tensors.md."""

from ._buffer import RDMAAction, RDMABuffer, get_rdma_backend, is_ibverbs_available
from ._local import LocalMemory

is_rdma_available = is_ibverbs_available


class RDMAReadTransferWarning(Warning):
    """Covey never issues this or the next two. Programs for Monarch filter them by name."""


class RDMAWriteTransferWarning(Warning):
    pass


class RDMATcpFallbackWarning(Warning):
    pass


__all__ = [
    "LocalMemory",
    "RDMAAction",
    "RDMABuffer",
    "RDMAReadTransferWarning",
    "RDMATcpFallbackWarning",
    "RDMAWriteTransferWarning",
    "get_rdma_backend",
    "is_ibverbs_available",
    "is_rdma_available",
]
