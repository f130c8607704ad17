"""Monarch on the workloads that cross processes, with its default transport (Unix sockets)."""

import sys
import time
from typing import Any

import numpy as np
from timing import BLOCK_BYTES, print_gbps, print_ns, require_isolation, times_each

require_isolation()

from monarch.actor import Actor, endpoint, this_host  # noqa: E402
from monarch.config import configure  # noqa: E402
from monarch.rdma import RDMABuffer  # noqa: E402

FLOOD = 3000


class Worker(Actor):
    def __init__(self) -> None:
        self.count = 0

    @endpoint
    async def echo(self, payload: bytes) -> bytes:
        return payload

    @endpoint
    async def increment(self) -> None:
        self.count += 1

    @endpoint
    async def take_count(self) -> int:
        count, self.count = self.count, 0
        return count

    @endpoint
    async def allocate(self, fill: int) -> Any:
        self.block = np.full(BLOCK_BYTES, fill, np.uint8)
        self.buffer = RDMABuffer(self.block.data)
        return self.buffer

    @endpoint
    async def write_to(self, target: Any) -> None:
        await target.write_from(self.block.data)

    @endpoint
    async def last_byte(self) -> int:
        return int(self.block[-1])


def flood(worker: Any) -> None:
    for _ in range(FLOOD):
        worker.increment.broadcast()
    assert worker.take_count.call_one().get() == FLOOD


def main(workload: str) -> None:
    # Without a NIC its buffers use TCP. On a small machine, 64 procs outlast its default patience.
    configure(
        rdma_allow_tcp_fallback=True,
        mesh_proc_spawn_max_idle="120s",
        host_spawn_ready_timeout="120s",
    )
    start = time.perf_counter()
    size = {"mesh_call8": 8, "launch64": 64, "write_tcp": 2}.get(workload, 1)
    procs = this_host().spawn_procs(per_host={"procs": size})
    mesh = procs.spawn("workers", Worker)
    payload = bytes(64)
    mesh.echo.call(payload).get()
    if workload == "remote_pingpong":
        print_ns(1000, lambda: mesh.echo.call_one(payload).get())
    elif workload == "remote_counting":
        print(*(ns / FLOOD for ns in times_each(1, lambda: flood(mesh))), sep="\n")
    elif workload == "mesh_call8":
        print_ns(200, lambda: mesh.echo.call(payload).get())
    elif workload == "write_tcp":
        writer, reader = mesh.slice(procs=0), mesh.slice(procs=1)
        writer.allocate.call_one(7).get()
        target = reader.allocate.call_one(1).get()
        print_gbps(lambda: writer.write_to.call_one(target).get())
        assert reader.last_byte.call_one().get() == 7
    procs.stop().get()
    if workload == "launch64":
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1])
