"""Actors that the tests share, and ways to run a whole program."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from covey.actor import Actor, concurrent_endpoint, endpoint

ROOT = Path(__file__).parents[3]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build"))
PATIENCE = 60


class Sync(Actor):
    """Runs whatever it is sent, on itself."""

    def __init__(self, setup: Callable[[Any], object] | None = None) -> None:
        self.log: list[Any] = []
        if setup:
            setup(self)

    @endpoint
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self, *args)

    @endpoint
    def add(self, item: Any, padding: bytes = b"") -> None:
        self.log.append(item)

    @endpoint
    def read(self) -> list[Any]:
        return self.log


class Async(Actor):
    def __init__(self, setup: Callable[[Any], object] | None = None) -> None:
        self.log: list[Any] = []
        self.gate = asyncio.Event()
        if setup:
            setup(self)

    async def _run(self, function: Callable[..., Any], args: Any) -> Any:
        result = function(self, *args)
        return await result if hasattr(result, "__await__") else result

    @endpoint
    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._run(function, args)

    @concurrent_endpoint
    async def beside(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._run(function, args)

    @endpoint(cancellable=True)
    async def yielding(self, function: Callable[..., Any], *args: Any) -> Any:
        return await self._run(function, args)

    @endpoint
    async def add(self, item: Any, padding: bytes = b"") -> None:
        self.log.append(item)

    @endpoint
    async def read(self) -> list[Any]:
        return self.log


def throw(error: BaseException) -> None:
    raise error


def eventually(condition: Callable[[], object]) -> None:
    """For what gives no event to wait on."""
    until = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < until
        time.sleep(0.005)


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def start_program(source: str, *flags: str) -> "subprocess.Popen[str]":
    """It can import this module, and has Python's usual SIGINT even if the tests do not."""
    head = (
        f"import os, signal, sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "import covey.actor; from covey.actor import *; from actors import *\n"
    )
    pipe = subprocess.PIPE
    command = [sys.executable, "-u", *flags, "-c", head + source]
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
