"""Actors in many processes and on many hosts. See docs/python-actors.md."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from . import _process
from ._actor import Actor, ActorMesh, as_endpoint
from ._calls import Accumulator, Endpoint, send
from ._command import BootstrapCommand, default_bootstrap_cmd
from ._context import Context, Instance, context, current_actor_name, current_rank, current_size
from ._controllers import get_or_spawn_controller
from ._endpoint import EndpointProperty, concurrent_endpoint, endpoint
from ._errors import ActorError, MeshFailure, SupervisionError
from ._future import Future, ready, returns_future
from ._meshes import HostMesh, ProcMesh, job_hosts, this_host, this_proc, wait_for_hosts
from ._ports import Channel, Port, PortReceiver
from ._protobuf import NativeMesh
from ._shape import Extent, Point, ValueMesh

if TYPE_CHECKING:
    from ._tensors import TensorUsage


def _end_the_job(failure: MeshFailure) -> None:
    if not failure.restart:
        sys.exit(1)


unhandled_fault_hook: Callable[[MeshFailure], object] = _end_the_job
"""Hears, on a thread of its own, of each failure of what the controller has spawned.

Assign your own. If it returns, the failure is handled. If it raises, the job ends with status 1.
"""


def on_signal(hook: Callable[[int], object] | None) -> None:
    """Runs `hook(signal)` on a thread of its own at SIGTERM, SIGHUP, SIGUSR1 and SIGUSR2.

    After the first two the job ends when the hook returns; until then, every actor takes calls.
    """
    _process.current().signal_hook = hook


def tensor_usage() -> "TensorUsage":
    """The memory that this process holds for tensors in messages, and how they last travelled."""
    from ._tensors import usage

    return usage()


def enable_transport(transport: object) -> None:
    """Accepted for Monarch's programs: Covey chooses the link to each process by itself."""


def shutdown_context(host_timeout: float | None = None) -> Future[None]:
    """Stops every actor and proc, as the program's exit does. A later spawn starts a new job."""
    if context().actor_instance._life:
        raise RuntimeError("only the controller's own program can shut the job down")
    done = ready(None)
    _process.shut_down()
    return done


__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorMesh",
    "BootstrapCommand",
    "Channel",
    "Context",
    "Endpoint",
    "EndpointProperty",
    "Extent",
    "Future",
    "HostMesh",
    "Instance",
    "MeshFailure",
    "NativeMesh",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "SupervisionError",
    "ValueMesh",
    "as_endpoint",
    "concurrent_endpoint",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "default_bootstrap_cmd",
    "enable_transport",
    "endpoint",
    "get_or_spawn_controller",
    "job_hosts",
    "on_signal",
    "returns_future",
    "send",
    "shutdown_context",
    "tensor_usage",
    "this_host",
    "this_proc",
    "unhandled_fault_hook",
    "wait_for_hosts",
]
