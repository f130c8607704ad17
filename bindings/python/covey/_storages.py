"""Makes PyTorch wait until Covey has let go of a storage, before it frees or moves its memory.

Holding a tensor keeps its storage object alive, but not that object's memory: `resize_(0)` frees
it, and `share_memory_()` or a multiprocessing queue moves it. Looking at each call would not be
enough, since peers and Covey's own threads use registered memory between calls. So while a storage
is claimed, that one object's methods are shadowed by guards.
"""

import contextlib
import functools
import os
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

from ._dlpack import Export
from ._errors import Error, Status
from ._lifetime import lock
from ._torch import storages_of

_MOVERS = ("resize_", "_share_fd_cpu_", "_share_filename_cpu_")

# For memory whose drop has ended, or was begun by someone else and is held up by a stalled peer.
_RELEASE_SECONDS = 30

# Takes the name of the storage's method. It lets go, and registers nothing anew inside its block.
Evictor = Callable[[str], contextlib.AbstractContextManager[None]]

_claims: dict[int, tuple["Claim", ...]] = {}  # by the storage's id(); under `lock`
_moving = threading.RLock()  # one move at a time, since each holds several evictors' locks


class Claim:
    """Keeps tensors and guards their storages, from before they are registered until release()."""

    def __init__(self, tensors: Sequence[Any], exports: Sequence[Export], evict: Evictor) -> None:
        """A PyTorch tensor's memory is kept by its storage, so it needs no export."""
        self.evict = evict
        self.released = threading.Event()
        self._kept: object = tensors, exports
        self.storages = storages_of(tensors)
        self._guarded = {id(storage): storage for storage in self.storages if storage is not None}
        with lock:
            alone = (self,)  # one for all, since a model has many storages
            for key, storage in self._guarded.items():
                _claims[key] = _claims.get(key, ()) + alone
                for name, guard in _GUARDS.items():
                    setattr(storage, name, types.MethodType(guard, storage))

    def release(self) -> None:
        with lock:
            while self._guarded:
                key, storage = self._guarded.popitem()
                _claims[key] = tuple(claim for claim in _claims[key] if claim is not self)
                if not _claims[key]:
                    del _claims[key]
                    for name in _MOVERS:
                        delattr(storage, name)
        self._kept, self.storages = None, []
        self.released.set()


def _guard(name: str, storage: Any, *arguments: Any, **keywords: Any) -> Any:
    move = functools.partial(getattr(type(storage), name), storage, *arguments, **keywords)
    if name != "resize_" and storage.is_shared():
        return move()  # it is in shared memory already, and stays there
    if name == "resize_" and arguments == (storage.nbytes(),):
        return storage
    with _moving, contextlib.ExitStack() as evictions:
        while True:
            with lock:
                claims = list(_claims.get(id(storage), ()))
                if not claims:
                    return move()
            for claim in claims:
                evictions.enter_context(claim.evict(name))
                if not claim.released.wait(_RELEASE_SECONDS):
                    raise Error(
                        Status.DEADLINE,
                        f"the storage's {name}() is refused, since a stalled peer still uses the "
                        "memory: resume or kill that peer",
                    )


_GUARDS = {name: functools.partial(_guard, name) for name in _MOVERS}


def _after_fork() -> None:
    """Nothing of Covey's uses the child's copy of the memory."""
    global _moving
    _moving = threading.RLock()
    for claim in {claim for claims in _claims.values() for claim in claims}:
        claim.released = threading.Event()
        claim.release()


os.register_at_fork(after_in_child=_after_fork)
