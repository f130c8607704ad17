"""Taking a coroutine's first step at once, ahead of the event loop.

Many endpoints never suspend, and making and running a task would be most of their cost. But
asyncio.current_task() must work from the first line on. So one task is made and left unstarted, and
is lent to coroutine after coroutine until one of them suspends. It then carries that one on.
"""

from __future__ import annotations

import asyncio
import contextvars
import sys
from collections.abc import Coroutine, Generator
from typing import Any

Body = Coroutine[Any, Any, None]

_NOTHING: Any = object()


class _Rest(Coroutine[Any, Any, None]):
    """The task's coroutine: what is left of a body after its first step, or else nothing."""

    body: Body | None = None
    context: contextvars.Context
    awaited: Any = _NOTHING  # what the first step yielded, until the task has seen it

    def send(self, value: Any) -> Any:
        if self.body is None:
            raise StopIteration
        if self.awaited is _NOTHING:
            return self.context.run(self.body.send, value)
        awaited, self.awaited = self.awaited, _NOTHING
        if asyncio.isfuture(awaited):
            awaited._asyncio_future_blocking = True  # another task may have awaited it meanwhile
        return awaited

    def throw(self, error: Any, *_: Any) -> Any:
        if self.body is None:
            raise error
        # The task was cancelled before it knew what the body awaits, so pass that on as it would.
        if asyncio.isfuture(self.awaited) and self.awaited.cancel():
            return self.send(None)
        self.awaited = _NOTHING
        return self.context.run(self.body.throw, error)

    def close(self) -> None:
        if self.body:
            self.body.close()

    def __await__(self) -> Generator[Any, Any, None]:
        raise NotImplementedError


class _Task(asyncio.Task[None]):
    touched = False

    def cancel(self, msg: Any = None) -> bool:
        self.touched = True
        return super().cancel(msg)

    def add_done_callback(self, *args: Any, **kwargs: Any) -> None:
        self.touched = True
        super().add_done_callback(*args, **kwargs)


class Spare:
    """It can be lent only until the loop next runs its callbacks, which start the task."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._rest = _Rest()
        self.task = _Task(self._rest, loop=loop)
        self._references = sys.getrefcount(self.task)

    def run(self, body: Body) -> bool:
        """Whether the task is still spare: the body has ended, and has not touched the task."""
        context = contextvars.copy_context()
        asyncio._enter_task(self._loop, self.task)
        try:
            self._rest.awaited = context.run(body.send, None)
        except StopIteration:
            pass
        else:
            self._rest.body, self._rest.context = body, context
        finally:
            asyncio._leave_task(self._loop, self.task)
        return not (
            self._rest.body or self.task.touched or sys.getrefcount(self.task) > self._references
        )
