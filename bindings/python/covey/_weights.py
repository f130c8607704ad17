"""Weight sync: publishing a model, and subscribing to one."""

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from . import _native as c
from ._errors import Error, Status
from ._future import Future, blocking, interruptible, nothing
from ._lifetime import Resource, lock
from ._native import lib
from ._state import Look, Model, Set, Source
from ._streams import Stream, after
from ._torch import change_count, mark_changed

T = TypeVar("T")


class Report(NamedTuple):
    """What a publisher or a subscriber did last."""

    holders: int  # subscribers that got the publisher's version
    missed: int  # and those that did not
    bytes: int  # that the subscriber fetched
    seconds: float
    backend: str
    relayed: bool  # from another subscriber


class _End(Resource):
    """Keeps one set for each model in step with that model's memory."""

    _filled: bool  # whether Covey writes the tensors

    def __init__(
        self,
        hub: Resource,
        transport: int,
        models: Sequence[Model],
        open_end: Callable[[list[int]], int],
    ) -> None:
        self._hub, self._transport = hub, transport
        self._sources = [Source(model) for model in models]
        self._sets: list[Set | None] = [None] * len(models)
        self._in_step = (
            True  # False if a replacement was interrupted, so that C may have other sets
        )

        # Held while sets are made and a request is started, and while memory is taken back.
        self._turn = threading.RLock()
        self._request: tuple[Future[Any], int] | None = None  # the latest, and its thread

        self._address = 0
        looks = self._look()
        with self._turn, self._sets_for(looks) as sets, lock:
            hub._live()
            super().__init__(hub, open_end([tensors._live() for tensors in sets]))
            self._sets = list(sets)

    # ---- Following the memory ----

    def _look(self) -> list[Look]:
        """Not under `_turn`: it runs the program's code, which may move storages."""
        looks = [source.look() for source in self._sources]
        for copy, look in enumerate(looks) if self._filled else ():
            if not self._fitting_set(copy, look):
                self._sources[copy].check_fillable(look)
        return looks

    def _fitting_set(self, copy: int, look: Look) -> Set | None:
        with lock:
            present = self._sets[copy] if copy < len(self._sets) else None
            if not present or not present.has(look):
                return None
            if len(self._sets) == 1 or present._address == self._served()[1]:
                return present
            # What has landed in a spare is not a version any more if the program has written there.
            return present if present.changes == change_count(look.tensors.values()) else None

    def _served(self) -> tuple[int, int | None]:
        """The version, and the address of its set. Needs the lock."""
        version = ctypes.c_uint64()
        served = lib.covey_weights_current(self._live(), ctypes.byref(version))
        return version.value, served

    @contextlib.contextmanager
    def _sets_for(self, looks: list[Look]) -> Iterator[list[Set]]:
        """Gives the sets that still fit and new ones for the rest, which a failure discards."""
        sets: list[Set] = []
        try:
            for copy, look in enumerate(looks):
                sets.append(self._set_for(copy, look))
            yield sets
        except BaseException:
            with lock:
                for unused in set(sets) - set(self._sets):
                    unused._discard()
            raise

    def _set_for(self, copy: int, look: Look) -> Set:
        if present := self._fitting_set(copy, look):
            return present
        with lock:
            self._hub._live()
            evict = functools.partial(self._evict, copy, look)
            made = Set(self._hub, self._transport, look, evict, filled=self._filled)
        # A spare is filled as soon as there is a version, whatever our streams still hold.
        for gpu in made.gpus if len(self._sources) > 1 else ():
            gpu.wait()
        return made

    def _replace(self, sets: Sequence[Set | None]) -> None:
        addresses = [tensors._address if tensors else None for tensors in (*sets, None)]
        self._in_step = False
        with lock:
            replaced = Future(lib.covey_weights_replace, (self._live(), *addresses[:2]), nothing)
        replaced.wait()
        with lock:
            old, self._sets, self._in_step = self._sets, list(sets), True
            for tensors in old:
                if tensors and tensors not in sets:
                    tensors._discard()

    @contextlib.contextmanager
    def _evict(self, copy: int, look: Look, _method: str) -> Iterator[None]:
        """Takes the set of that look away, since PyTorch is about to free some of its memory."""
        with self._turn:
            present = self._sets[copy] if copy < len(self._sets) else None
            if self._address and (not self._in_step or (present and present.look is look)):
                self._end_request()
                self._replace([None if each is present else each for each in self._sets])
            yield

    def _end_request(self) -> None:
        """Another thread's is left to finish. This thread might be waiting for itself."""
        if self._request:
            future, thread = self._request
            if thread == threading.get_ident():
                future.cancel()
            future._settle(math.inf)

    def _sync(
        self, start: Any, version: int, stream: Stream, result: Callable[[int], T], **options: Any
    ) -> Future[T]:
        """Starts a publish or an update, on the memory that the models have now."""
        self._live()
        looks = self._look()
        with self._turn:
            with self._sets_for(looks) as sets:
                if sets != self._sets or not self._in_step:
                    self._replace(sets)
            if self._filled:
                mark_changed(tensor for look in looks for tensor in look.tensors.values())
            for tensors, look in zip(sets, looks, strict=True) if len(sets) > 1 else ():
                tensors.changes = change_count(look.tensors.values())
            gpus = {gpu for tensors in sets for gpu in tensors.gpus}
            given = c.options(c.SyncOptions, after_stream=after(stream, gpus), **options)
            with lock:
                future = Future(start, (self._live(), version, given), result)
            if not self._request or self._request[0].done():
                self._request = future, threading.get_ident()
            return future

    # ---- The rest ----

    def report(self) -> Report:
        last = c.Report(ctypes.sizeof(c.Report))
        with lock:
            c.check(lib.covey_weights_last(self._live(), ctypes.byref(last)))
        backend = c.decode(last.backend)
        return Report(last.holders, last.missed, last.bytes, last.time / 1e9, backend, last.relayed)

    def _discard(self) -> None:
        lib.covey_future_release(lib.covey_weights_close(self._take()))
        self._sets, self._sources = [], []

    @interruptible
    def close(self) -> None:
        """Leaves the hub, and lets go of the tensors."""
        with lock:
            if not self._address:
                return
            left = Future(lib.covey_weights_close, (self._take(),), nothing)
        try:
            left.wait()
        finally:
            with lock:
                drops = [tensors.drop() for tensors in self._sets if tensors]
                self._sets, self._sources = [], []
        for drop in drops:
            drop.wait()


class Publisher(_End):
    """One trainer rank, from Hub.publisher()."""

    _filled = False

    @interruptible
    def publish_async(
        self,
        version: int,
        *,
        subscribers: int = 0,
        keep: bool = False,
        timeout: float | None = None,
        stream: Stream = None,
    ) -> Future[None]:
        """Offers the model's values as `version`. They must not change until this has ended.

        It waits for every subscriber that the hub knows, and for at least `subscribers` ranks.
        With `keep` the values stay on offer until withdraw(); a latecomer refuses changed ones.
        """
        return self._sync(
            lib.covey_weights_publish,
            c.unsigned(version, "the version"),
            stream,
            nothing,
            timeout=c.nanoseconds(timeout),
            subscribers=c.unsigned(subscribers, "subscribers"),
            keep=keep,
        )

    publish = blocking(publish_async)

    def withdraw(self) -> None:
        """Ends an offer. On return the values may change."""
        with lock:
            lib.covey_weights_withdraw(self._live())


def _version(update: int) -> int:
    version = ctypes.c_uint64()
    c.check(lib.covey_weights_update_result(update, ctypes.byref(version)))
    return version.value


class Subscriber(_End):
    """One generator rank, from Hub.subscriber()."""

    _filled = True

    @interruptible
    def update_async(
        self, at_least: int = 0, *, timeout: float | None = None, stream: Stream = None
    ) -> Future[int]:
        """Moves to the newest version, and gives it. Do not use the weights until this has ended.

        It waits for a version if there is none yet, or the newest is below `at_least`.
        """
        at_least, duration = c.unsigned(at_least, "at_least"), c.nanoseconds(timeout)
        checked = False

        def result(update: int) -> int:
            nonlocal checked
            if not checked:
                self._check_landed()
            checked = True
            return _version(update)

        return self._sync(lib.covey_weights_update, at_least, stream, result, timeout=duration)

    def _check_landed(self) -> None:
        """The model may have been given other tensors while the update was open."""
        for source, tensors in zip(self._sources, self._sets, strict=True):
            filled = tensors and tensors.look
            if filled and source.look().places != filled.places:
                raise Error(
                    Status.STALE,
                    "the model was given other memory during the update, which went to the old: "
                    "update again",
                )

    update = blocking(update_async)

    def _current(self) -> tuple[int, Any]:
        with lock:
            version, served = self._served()
            for source, tensors in zip(self._sources, self._sets, strict=True):
                if tensors and tensors.look and tensors._address == served:
                    return version, source.served(tensors.look)
        return 0, None

    @property
    def version(self) -> int:
        """The version of `current`, or 0."""
        return self._current()[0]

    @property
    def current(self) -> Any:
        """The module or state_dict to serve from.

        None before an update, after one failed part-way, and once its storage was freed or moved.
        """
        return self._current()[1]
