"""Ray on the workloads that cross processes."""

import asyncio
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from timing import BLOCK_BYTES, REPEATS, print_gbps, print_ns, print_tensor_calls, require_isolation


class Worker:
    def echo(self, payload: bytes) -> bytes:
        return payload

    def total(self, array: NDArray[np.int64], step: int) -> int:
        return int(array[::step].sum())

    def allocate(self) -> None:
        self.weights = np.ones(BLOCK_BYTES, np.uint8)

    def load(self, weights: NDArray[np.uint8]) -> None:
        self.weights[:] = weights


class AsyncWorker:
    async def echo(self, payload: bytes) -> bytes:
        return payload


async def time_awaits(worker: Any, payload: bytes) -> None:
    for repeat in range(REPEATS + 1):
        start = time.perf_counter_ns()
        for _ in range(500):
            await worker.echo.remote(payload)
        if repeat:
            print((time.perf_counter_ns() - start) / 500, flush=True)


def main(workload: str) -> None:
    require_isolation()
    import ray

    # A small object store is soon all touched, which makes it faster.
    ray.init(
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        log_to_driver=False,
        object_store_memory=4 * BLOCK_BYTES,
    )
    actor = ray.remote(num_cpus=0, enable_task_events=False)(
        AsyncWorker if workload in ("py_call_async", "py_call_await") else Worker
    )
    mesh = [actor.remote() for _ in range(8 if workload.endswith("mesh_call8") else 1)]
    payload = bytes(64)
    if workload in ("remote_pingpong", "py_call", "py_call_async"):
        print_ns(1000, lambda: ray.get(mesh[0].echo.remote(payload)))
    elif workload == "py_tensor_arg":
        print_tensor_calls(lambda *arguments: int(ray.get(mesh[0].total.remote(*arguments))))
    elif workload == "py_call_await":
        asyncio.run(time_awaits(mesh[0], payload))
    elif workload == "py_launch8":
        ray.get(mesh[0].echo.remote(payload))
        for _ in range(REPEATS):
            start = time.perf_counter()
            mesh = [actor.remote() for _ in range(8)]
            ray.get([each.echo.remote(payload) for each in mesh])
            print(time.perf_counter() - start, flush=True)
            for each in mesh:
                ray.kill(each)
    elif workload.endswith("mesh_call8"):
        print_ns(200, lambda: ray.get([each.echo.remote(payload) for each in mesh]))
    elif workload == "write_shm":
        ray.get(mesh[0].allocate.remote())
        weights = np.ones(BLOCK_BYTES, np.uint8)
        for _ in range(8):
            ray.get(mesh[0].load.remote(weights))
        print_gbps(lambda: ray.get(mesh[0].load.remote(weights)))


if __name__ == "__main__":
    main(sys.argv[1])
