"""Actors for the tests of tensors in messages. Procs import this, so it imports no PyTorch."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from covey.actor import Actor, Port, concurrent_endpoint, endpoint, tensor_usage

from actors import eventually


def held() -> int:
    return tensor_usage().held


def stop_process(pid: int) -> None:
    os.kill(pid, signal.SIGSTOP)

    def is_stopped(thread: str) -> bool:
        with open(f"/proc/{pid}/task/{thread}/stat") as stat:
            return stat.read().rpartition(") ")[2][0] == "T"

    eventually(lambda: all(map(is_stopped, os.listdir(f"/proc/{pid}/task"))))


# Shared by the actors of a proc, so that one can let another go on.
gate = threading.Semaphore(0)


class Carrier(Actor):
    def __init__(self, kept: Any = None) -> None:
        self.kept = kept

    @endpoint
    def echo(self, value: Any) -> Any:
        return value

    @endpoint
    def keep(self, value: Any) -> None:
        self.kept = value

    @endpoint
    def give(self) -> Any:
        return self.kept

    @endpoint
    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    @endpoint
    def run_on_self(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(self, *arguments)

    @endpoint
    def after_gate(self, value: Any = None) -> Any:
        gate.acquire()
        return value

    @endpoint
    def open_gate(self) -> None:
        gate.release()

    @endpoint(explicit_response_port=True)
    def answer_across_a_cancel(self, port: Any, made: Port[None]) -> None:
        """Waits at the gate between taking its result's snapshot and sending the reply."""
        work = port._work

        def reply(*message: Any) -> None:
            made.send(None)
            gate.acquire()
            work.reply(*message)

        port._work = SimpleNamespace(is_open=work.is_open, cancelled=work.cancelled, reply=reply)
        port.send(self.kept)

    @endpoint(explicit_response_port=True)
    def delegate(self, port: Port[Any], other: Any) -> None:
        other.answer.broadcast(port)

    @endpoint
    def answer(self, port: Port[Any]) -> None:
        port.send(self.kept)


class AsyncCarrier(Actor):
    def __init__(self) -> None:
        self.seen: list[Any] = []

    @concurrent_endpoint
    async def note(self, value: Any) -> None:
        self.seen.append(value)

    @endpoint
    async def give(self) -> list[Any]:
        return self.seen

    @endpoint
    async def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return await function(*arguments)

    @endpoint
    async def report_a_fetch(self, port: Port[str]) -> None:
        async def watch() -> None:
            while len(asyncio.all_tasks()) < 2:  # the other is the next message's
                await asyncio.sleep(0.005)
            port.send("a message is waiting, and the loop runs")

        port.send("at the gate")
        await asyncio.to_thread(gate.acquire)
        self.watcher = asyncio.create_task(watch())
