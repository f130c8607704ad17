"""The registry: an actor in the controller's process, through which any actor spawns there."""

from __future__ import annotations

import pickle
import threading
from typing import Any, TypeVar, cast

from . import _process
from ._actor import Actor
from ._endpoint import endpoint
from ._errors import MeshFailure
from ._future import Future
from ._meshes import HostMesh, job_hosts, this_proc

_Actor = TypeVar("_Actor", bound=Actor)

_lock = threading.RLock()


class Registry(Actor):
    def __init__(self) -> None:
        self.controllers: dict[str, Actor] = {}

    @endpoint
    def spawn(self, name: str, cls: type[Actor], args: Any, kwargs: Any) -> Actor:
        return this_proc().spawn(name, cls, *args, **kwargs)

    @endpoint
    def get_or_spawn(self, name: str, cls: type[Actor], args: Any, kwargs: Any) -> Actor:
        if name not in self.controllers:
            self.controllers[name] = this_proc().spawn(name, cls, *args, **kwargs)
        return self.controllers[name]

    @endpoint
    def hosts(self, live: bool) -> HostMesh:
        return job_hosts(live=live)

    def __supervise__(self, failure: MeshFailure) -> bool:
        """These actors are the controller's in all but name, so it decides."""
        if self.controllers.get(failure.mesh_name) is failure.mesh:
            self.controllers.pop(failure.mesh_name, None)
        _process.current().fault(failure)
        return True


def registry_pickle() -> bytes:
    """Empty in a job whose controller is no Python program."""
    process = _process.current()
    with _lock:
        if not process.registry and not process.is_proc:
            root = process.root
            process.registry = pickle.dumps(
                root.proc._spawn("registry", Registry, (), {}, b"", root)
            )
    return process.registry


def registry() -> Registry:
    found = registry_pickle()
    if not found:
        raise RuntimeError("this needs a job whose controller is a Python program")
    return cast(Registry, pickle.loads(found))


def get_or_spawn_controller(
    name: str, Class: type[_Actor], *args: Any, **kwargs: Any
) -> Future[_Actor]:
    """The job's one actor of that name. The first to ask spawns it, in the controller's process."""
    return cast(Future[_Actor], registry().get_or_spawn.call_one(name, Class, args, kwargs))
