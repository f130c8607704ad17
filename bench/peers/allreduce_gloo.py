"""PyTorch's gloo: the sums of bench/mesh/all_reduce.c. Prints one figure for each repeat."""

import os
import sys
import time
from pathlib import Path
from typing import Any

from ranks import run_ranks

REPEATS = 5


def measure(rank: int, barrier: Any, folder: Path, ranks: int, small: bool) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    elements, times, unit = (2, 32, 1e-9) if small else (16 << 20, 4, 1e-3)
    first = (torch.arange(elements) % 1000).float()
    for repeat in range(REPEATS + 1):
        values = first.clone()
        dist.barrier()
        start = time.perf_counter()
        for _ in range(times):
            dist.all_reduce(values)
        dist.barrier()
        took = time.perf_counter() - start
        assert values.equal(first * float(ranks**times))
        if repeat and rank == 0:
            print(took / times / unit)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    is_small = sys.argv[1] == "allreduce_small"
    count = 2 if is_small else 4
    run_ranks(count, measure, count, is_small)
