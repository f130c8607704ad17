"""One-sided tensor transfers and weight sync between processes and GPUs. See docs/python.md."""

from . import _native
from ._dlpack import Tensor
from ._errors import Error, Status
from ._future import Future
from ._hub import Hub
from ._memory import Grant, Memory, RemoteBuffer, View
from ._plan import Pages, Plan, PlanFuture, Range, Route, Stride
from ._state import Model, Shard, StateDict
from ._transport import Notification, Transport
from ._weights import Publisher, Report, Subscriber

__version__ = _native.decode(_native.lib.covey_version())

__all__ = [
    "Error",
    "Future",
    "Grant",
    "Hub",
    "Memory",
    "Model",
    "Notification",
    "Pages",
    "Plan",
    "PlanFuture",
    "Publisher",
    "Range",
    "RemoteBuffer",
    "Report",
    "Route",
    "Shard",
    "StateDict",
    "Status",
    "Stride",
    "Subscriber",
    "Tensor",
    "Transport",
    "View",
]
