"""The runtime that a Hub works on: one of its own, or that of the job which the process is in."""

import ctypes
import ipaddress
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from . import _native as c
from ._lifetime import Resource, lock
from ._native import lib


class Runtime(NamedTuple):
    owner: Resource
    transport: int
    caller: Callable[[], int]  # the covey_ctx that owns what is opened now
    ports: dict[str, int]  # by the addresses at which it listens

    def listen(self, address: str) -> str:
        """Gives the address with the port in use. A job goes on listening after its hub closes."""
        host, _, wanted = address.rpartition(":")
        if address not in self.ports:
            port = ctypes.c_uint16()
            c.check(lib.covey_listen(self.caller(), c.encode(address), ctypes.byref(port)))
            address = address if int(wanted) else f"{host}:{port.value}"
            self.ports[address] = port.value
        return address


class _Owner(Resource):
    def close(self) -> None:
        with lock:
            address = self._take()
        lib.covey_runtime_destroy(address)


def start(secret_file: str | None, advertise: str | None) -> Runtime:
    """The first runtime of a process that a job has started takes its place in that job."""
    join = c.options(c.JoinOptions, address=c.encode(advertise), secret_file=c.encode(secret_file))
    with c.signals_blocked():
        owner = _Owner(None, c.create(lib.covey_runtime_create, None))

    def root() -> int:
        return int(lib.covey_runtime_root(owner._live()))

    try:
        c.check(lib.covey_runtime_join(owner._address, join, None))
        with c.signals_blocked():
            return Runtime(owner, c.create(lib.covey_transport_of, root()), root, {})
    except BaseException:
        owner.close()
        raise


def _has_actors() -> bool:
    return getattr(sys.modules.get("covey.actor._process"), "_current", None) is not None


def is_in_job() -> bool:
    return _has_actors() or "COVEY_TICKET_FD" in os.environ


_job: Runtime | None = None


def of_job(*, with_actors: bool) -> Runtime:
    """A rank of `covey exec` that has no use for covey.actor keeps its own ways with signals."""
    global _job
    with lock:
        if not _job or not _job.owner._address:
            _job = (
                _of_actors() if with_actors or "covey.actor" in sys.modules else start(None, None)
            )
        return _job


def _of_actors() -> Runtime:
    from .actor import _core, _transport, context

    owner = _transport.current()
    return Runtime(owner, owner._live(), lambda: _core.address(context()._life), {})


def job_address() -> str | None:
    """Where other hosts reach this process's actors, if it has any."""
    if not _has_actors():
        return None
    own = ipaddress.IPv6Address(bytes(lib.covey_self(_of_actors().caller()).host))
    return str(own.ipv4_mapped or f"[{own}]")
