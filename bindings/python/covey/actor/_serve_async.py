"""An async actor's event loop.

The loop sleeps in Covey, which then reads the links on this very thread. Once the actor's own code
has descriptors for the loop to watch, it sleeps in epoll instead, and Covey's thread wakes it.
"""

from __future__ import annotations

import asyncio
import selectors
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from . import _core, _payload
from ._awaiting import Bridge, until_ended
from ._eager import Spare
from ._serve import Event, Server


class _Selector(selectors.EpollSelector):
    def __init__(self, server: Server, take_mail: Callable[[float | None], None]) -> None:
        super().__init__()
        self._inbox = server.inbox
        self._take_mail = take_mail
        self.descriptors = 0
        self._bell = self._inbox.arm()
        super().register(self._bell, selectors.EVENT_READ)

    def register(self, fileobj: Any, events: int, data: Any = None) -> selectors.SelectorKey:
        key = super().register(fileobj, events, data)
        self.descriptors += 1
        return key

    def unregister(self, fileobj: Any) -> selectors.SelectorKey:
        key = super().unregister(fileobj)
        self.descriptors -= 1
        return key

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = []
        if self.descriptors > 1:  # the first is the loop's own pipe, which _Loop does not need
            self._inbox.arm()
            if timeout != 0:
                _core.step_aside()
            ready = [each for each in super().select(timeout) if each[0].fd != self._bell]
            timeout = 0
        self._take_mail(timeout)
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, selector: _Selector, inbox: _core.Inbox) -> None:
        self.stirred = False
        """Whether it has been given anything to do since this was cleared."""
        self.roused = False
        """The same, by another thread."""
        self._inbox = inbox
        super().__init__(selector)

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        self.stirred = True
        return super().call_soon(callback, *args, context=context)

    def call_at(  # type: ignore[override]
        self, when: float, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.TimerHandle:
        self.stirred = True
        return super().call_at(when, callback, *args, context=context)

    def stop(self) -> None:
        self.stirred = True
        super().stop()

    def call_soon_threadsafe(  # type: ignore[override]
        self, callback: Any, *args: Any, context: Any = None
    ) -> asyncio.Handle:
        handle = super().call_soon_threadsafe(callback, *args, context=context)
        self.roused = True
        self._inbox.ring()
        return handle


async def _awaited(result: Any) -> Any:
    return await result if hasattr(result, "__await__") else result


@types.coroutine
def _fetched(data: bytes) -> Generator[Any, None, Any]:
    """Other tasks run meanwhile. Other mail does not, since this message's work is not shared."""
    arrival = _payload.begin(data)
    while arrival and (fetch := arrival.pending()):
        yield from until_ended(fetch)
    return arrival


class _AsyncServer:
    def __init__(self, server: Server) -> None:
        self.server = server
        self.selector = _Selector(server, self.take_mail)
        self.loop = _Loop(self.selector, server.inbox)
        self.bridge = Bridge(self.loop, server.inbox, own=True)
        self.tasks: dict[_core.Work, asyncio.Task[None]] = {}
        self.running: set[_core.Work] = set()
        self.hooks = asyncio.Lock()
        self.cleaned = False

    def take_mail(self, timeout: float | None) -> None:
        """While messages are all that an idle loop has to do, they are served from here."""
        loop, poll, spare = self.loop, self.server.life.poll, None
        loop.stirred = False
        events: Any = poll(timeout) or ()
        while timeout is None and len(events) == 1 and type(events[0]) is tuple:
            kind, work, text, content = events[0]
            if kind != _core.MESSAGE or loop.roused or loop.stirred:
                break
            if not spare:
                spare = Spare(loop)
                loop.stirred = False
            self.tasks[work] = spare.task
            unused = spare.run(self.serve(work, text, content))
            events = work = content = ()  # an idle actor keeps no message
            if unused and not (loop.stirred or loop.roused) and self.selector.descriptors == 1:
                events = poll(None) or ()
        loop.roused = False
        for event in events:
            self.dispatch(event)

    def dispatch(self, event: Event | Callable[[], object]) -> None:
        """A task that is made here takes its first step as soon as the selector has returned."""
        if callable(event):
            event()
            return
        kind, work, text, content = event
        if kind == _core.MESSAGE:
            self.start(work, self.serve(work, text, content))
        elif kind == _core.ENDING:
            self.server.ending = True
            for each in list(self.running):  # the others have yet to start, and will see `ending`
                self.tasks[each].cancel()
        elif kind == _core.CLEANUP:
            self.start(work, self.clean_up(work, text, content))
        else:
            self.start(work, self.hook(kind, work, text, content))

    def start(self, work: _core.Work, body: Coroutine[Any, Any, None]) -> None:
        self.tasks[work] = asyncio.Task(body, loop=self.loop)

    async def serve(self, work: _core.Work, kind: str, data: bytes) -> None:
        server = self.server
        try:
            arrival = None
            if data[:1] == _payload.CARRIES and kind.startswith("python.") and not server.ending:
                arrival = await _fetched(data)
            request = server.accept(work, kind, data, arrival)
            if not request:
                return
            spec = request.spec
            if spec.concurrent:
                work.share()
            if spec.cancellable and work.is_open():
                work.watch(server.inbox, lambda: self.withdraw(work))
            self.running.add(work)
            try:
                value = spec.method(server.actor, *request.args, **request.kwargs)
                if hasattr(value, "send") and hasattr(value, "__await__"):
                    value = await value
            except asyncio.CancelledError as error:
                if server.ending:
                    server.abandon(work)
                elif work.cancelled():
                    server.finish(work)
                else:
                    server.raised(request, error)
            except BaseException as error:
                server.raised(request, error)
            else:
                server.returned(request, value)
        finally:
            self.running.discard(work)
            del self.tasks[work]

    def withdraw(self, work: _core.Work) -> None:
        if work in self.running and work.cancelled() and not self.server.ending:
            self.tasks[work].cancel()

    async def hook(self, kind: int, work: _core.Work, text: str, content: Any) -> None:
        server = self.server
        self.running.add(work)
        work.share()
        try:
            async with self.hooks:
                subject, handled = server.hook_begin(kind, text, content)
                handled = await _awaited(handled)
        except BaseException as error:
            if server.ending and isinstance(error, asyncio.CancelledError):
                server.finish(work)
            else:
                server.fail(work, error, "its hook raised")
        else:
            server.hook_end(kind, work, subject, handled)
        finally:
            self.running.discard(work)
            del self.tasks[work]

    async def clean_up(self, work: _core.Work, cause: str, status: int) -> None:
        failure = None
        try:
            await _awaited(self.server.cleanup_begin(cause, status))
        except BaseException as error:
            failure = error
        others = asyncio.all_tasks() - {self.tasks[work]}
        for task in others:
            task.cancel()
        try:
            await asyncio.gather(*others, return_exceptions=True)
            await self.loop.shutdown_asyncgens()
        finally:
            self.server.cleanup_end(work, failure)
            self.cleaned = True
            self.loop.stop()


def serve(
    server: Server, init: _core.Work, make: Callable[[], object], events: list[Event]
) -> None:
    """Makes the actor, takes over `events`, and returns once the actor has cleaned up."""
    try:
        runner = _AsyncServer(server)
    except OSError as error:
        server.fail(init, error, "error spawning actor mesh: it has no event loop")
        return
    loop = runner.loop

    async def initialise() -> None:
        server.initialise(init, make)
        del runner.tasks[init]

    asyncio.set_event_loop(loop)
    runner.start(init, initialise())
    while events:
        runner.dispatch(events.pop(0))
    while not runner.cleaned:  # the actor's code may stop the loop, or raise SystemExit in a task
        try:
            loop.run_forever()
        except (SystemExit, KeyboardInterrupt) as error:
            server.instance.abort(f"one of its tasks raised {error!r}")
    asyncio.set_event_loop(None)
    loop.close()
