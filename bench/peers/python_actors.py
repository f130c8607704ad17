"""The py_* workloads, for Covey and Monarch: the same program, but for its import."""

import asyncio
import importlib
import sys
import time
from typing import Any

from timing import REPEATS, print_ns, print_tensor_calls, require_isolation

require_isolation()

PACKAGE, WORKLOAD = sys.argv[1:]
actor: Any = importlib.import_module(f"{PACKAGE}.actor")
endpoint = actor.endpoint
PAYLOAD = bytes(64)
# A repeat takes a similar time for both.
CALLS = 10_000 if PACKAGE == "covey" else 500


class SyncEcho(actor.Actor):
    @endpoint
    def echo(self, payload: bytes) -> bytes:
        return payload


class AsyncEcho(actor.Actor):
    @endpoint
    async def echo(self, payload: bytes) -> bytes:
        return payload


class Summer(actor.Actor):
    @endpoint
    async def total(self, array: Any, step: int) -> int:
        return int(array[::step].sum())


def launch(size: int) -> tuple[Any, Any]:
    procs = actor.this_host().spawn_procs({"procs": size})
    mesh = procs.spawn("echo", SyncEcho if WORKLOAD == "py_call" else AsyncEcho)
    assert list(mesh.echo.call(PAYLOAD).get().values()) == [PAYLOAD] * size
    return procs, mesh


def time_launches() -> None:
    for repeat in range(REPEATS + 1):
        start = time.perf_counter()
        procs, _ = launch(8)
        if repeat:
            print(time.perf_counter() - start, flush=True)
        procs.stop().get()


async def time_awaits(mesh: Any) -> None:
    for repeat in range(REPEATS + 1):
        start = time.perf_counter_ns()
        for _ in range(CALLS):
            assert await mesh.echo.call_one(PAYLOAD) == PAYLOAD
        if repeat:
            print((time.perf_counter_ns() - start) / CALLS, flush=True)


def main() -> None:
    if WORKLOAD == "py_launch8":
        return time_launches()
    if WORKLOAD == "py_tensor_arg":
        summer = actor.this_host().spawn_procs({"procs": 1}).spawn("summer", Summer)
        return print_tensor_calls(lambda *arguments: summer.total.call_one(*arguments).get())
    procs, mesh = launch(8 if WORKLOAD == "py_mesh_call8" else 1)

    def call_one() -> None:
        assert mesh.echo.call_one(PAYLOAD).get() == PAYLOAD

    def call() -> None:
        assert list(mesh.echo.call(PAYLOAD).get().values()) == [PAYLOAD] * 8

    if WORKLOAD == "py_call_await":
        asyncio.run(time_awaits(mesh))
    elif WORKLOAD == "py_mesh_call8":
        print_ns(CALLS // 10, call)
    else:
        print_ns(CALLS, call_one)
    procs.stop().get()


if __name__ == "__main__":
    main()
