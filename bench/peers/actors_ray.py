"""Ray on the workloads that cross processes."""

import sys

import numpy as np
from numpy.typing import NDArray
from timing import BLOCK_BYTES, print_gbps, print_ns, require_isolation


class Worker:
    def echo(self, payload: bytes) -> bytes:
        return payload

    def allocate(self) -> None:
        self.weights = np.ones(BLOCK_BYTES, np.uint8)

    def load(self, weights: NDArray[np.uint8]) -> None:
        self.weights[:] = weights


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
    actor = ray.remote(num_cpus=0, enable_task_events=False)(Worker)
    mesh = [actor.remote() for _ in range(8 if workload == "mesh_call8" else 1)]
    payload = bytes(64)
    if workload == "remote_pingpong":
        print_ns(1000, lambda: ray.get(mesh[0].echo.remote(payload)))
    elif workload == "mesh_call8":
        print_ns(200, lambda: ray.get([each.echo.remote(payload) for each in mesh]))
    elif workload == "write_shm":
        ray.get(mesh[0].allocate.remote())
        weights = np.ones(BLOCK_BYTES, np.uint8)
        for _ in range(8):
            ray.get(mesh[0].load.remote(weights))
        print_gbps(lambda: ray.get(mesh[0].load.remote(weights)))


if __name__ == "__main__":
    main(sys.argv[1])
