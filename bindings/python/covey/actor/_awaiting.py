"""Waking an asyncio loop when a handle ends."""

import asyncio
import time
import weakref
from collections.abc import Generator
from typing import Any

from . import _core

# A reply from this host often comes sooner than the loop could sleep and wake, so an await first
# blocks for this long. Once that has been in vain, the next few do not try.
_BRIEF_WAIT = 150e-6
_SKIPS_AFTER_MISS = 16

# Awaits that never suspend would starve the loop's other tasks.
_LONGEST_TURN = 500e-6


class Bridge:
    """An event loop's inbox. The loop keeps this, and this keeps the tasks that wait."""

    def __init__(self, loop: asyncio.AbstractEventLoop, inbox: _core.Inbox, own: bool) -> None:
        """An `own` loop is an actor's, which sleeps in Covey and opens the inbox itself."""
        self.loop = loop
        self.inbox = inbox
        self.own = own
        self.waiters: set[asyncio.Future[None]] = set()
        self.skips = 0
        self.turn_ends = 0.0
        bridges[id(loop)] = self
        if not own:
            loop.add_reader(inbox.arm(), self._open)

    def _open(self) -> None:
        callbacks = self.inbox.take()
        self.inbox.arm()
        for callback in callbacks:
            callback()

    def __del__(self) -> None:
        self.inbox.close()


bridges: "weakref.WeakValueDictionary[int, Bridge]" = weakref.WeakValueDictionary()


def _wake(waiter: "asyncio.Future[None] | None") -> None:
    if waiter and not waiter.done() and not waiter.get_loop().is_closed():
        waiter.set_result(None)


def until_ended(handle: _core.Handle) -> Generator[Any, None, None]:
    loop = asyncio.get_running_loop()
    bridge = bridges.get(id(loop)) or Bridge(loop, _core.inbox(), own=False)
    tries = not bridge.own and not bridge.skips
    if handle.wait(_BRIEF_WAIT if tries else 0):
        if time.monotonic() > bridge.turn_ends:
            yield
            bridge.turn_ends = time.monotonic() + _LONGEST_TURN
        return
    waiter = loop.create_future()
    weak = weakref.ref(waiter)  # a handle that never ends must not keep a closed loop
    handle.watch(bridge.inbox, lambda: _wake(weak()))
    if not bridge.own:
        bridge.skips = _SKIPS_AFTER_MISS if tries else bridge.skips - 1
        _core.step_aside()
    bridge.waiters.add(waiter)
    try:
        yield from waiter
    finally:
        bridge.waiters.discard(waiter)
