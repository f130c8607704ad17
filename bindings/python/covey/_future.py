"""Futures, which are waited for or awaited."""

import asyncio
import contextlib
import math
import os
import time
from collections.abc import Callable, Generator
from typing import Any, Generic, ParamSpec, TypeVar

from ._errors import Error, Status
from ._lifetime import POST, expect, forget
from ._native import check, failure, lib, nanoseconds

T = TypeVar("T")
P = ParamSpec("P")

# Python handles signals only between calls, so a wait comes up for air this often.
_SLICE_SECONDS = 0.05


class Future(Generic[T]):
    """Work that has started. It goes on whether or not anybody keeps or waits for this."""

    def __init__(self, address: int, result: Callable[[int], T]) -> None:
        self._address = address
        self._result = result
        self._pid = os.getpid()

    # Bound early, since the module's names may be gone when the interpreter exits.
    def __del__(
        self, getpid: Callable[[], int] = os.getpid, release: Any = lib.covey_future_release
    ) -> None:
        if self._pid == getpid():
            release(self._address)

    def __reduce__(self) -> str:
        raise TypeError("a Future cannot be copied or pickled")

    def _live(self) -> int:
        if self._pid != os.getpid():
            raise Error(Status.STALE, "this Future belongs to the process before a fork")
        return self._address

    def _settle(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while True:
            span = nanoseconds(min(timeout, _SLICE_SECONDS)) if timeout else 0
            status: int = lib.covey_wait_for(self._live(), span)
            if status != Status.PENDING or (timeout := deadline - time.monotonic()) <= 0:
                return status

    def done(self) -> bool:
        return self._settle(0) != Status.PENDING

    def cancel(self) -> None:
        """Asks the work to end early. Its memory is in use until the future has ended."""
        lib.covey_future_cancel(self._live())

    def wait(self, timeout: float | None = None) -> T:
        """Gives the result or raises Error. After TimeoutError or Ctrl-C the work goes on."""
        status = self._settle(math.inf if timeout is None else timeout)
        if status == Status.PENDING:
            raise TimeoutError(f"the future has not ended after {timeout} s; the work goes on")
        check(status)
        return self._result(self._address)

    def _finish(self) -> T:
        try:
            self._settle(math.inf)
        except BaseException:
            self.cancel()
            self._settle(math.inf)
            raise
        return self.wait()

    def _failure(self, index: int) -> Error | None:
        status = lib.covey_future_result(self._live(), index)
        return failure(status) if status else None

    async def _ended(self) -> None:
        if self.done():
            return
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(ended.set)

        signal = expect(wake)
        if status := lib.covey_future_watch(self._address, POST, signal):
            forget(signal)
            raise failure(status)
        try:
            await ended.wait()
        except asyncio.CancelledError:
            self.cancel()
            await ended.wait()
            raise

    def __await__(self) -> Generator[Any, None, T]:
        """Cancelling the asyncio task cancels the work, and waits for it to end."""
        yield from self._ended().__await__()
        return self.wait()


def nothing(_future: int) -> None:
    """The result of a future that only succeeds or fails."""


def blocking(start: Callable[P, Future[T]]) -> Callable[P, T]:
    """Makes NAME of NAME_async. Ctrl-C cancels the work, and is raised once that has ended."""

    def finish(*arguments: P.args, **keywords: P.kwargs) -> T:
        return start(*arguments, **keywords)._finish()

    finish.__name__ = start.__name__.removesuffix("_async")
    finish.__qualname__ = start.__qualname__.removesuffix("_async")
    finish.__doc__ = start.__doc__
    vars(finish)["__wrapped__"] = start
    return finish
