"""What the peers written in Python share. Each prints one figure for each repeat."""

import socket
import sys
import time
from collections.abc import Callable
from typing import Any

BLOCK_BYTES = 256 << 20
REPEATS = 3


def require_isolation() -> None:
    """Call this before importing a peer: some look for outside addresses when they start."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("run this through scripts/bench, which gives it a network with only loopback")


def times_each(count: int, work: Callable[[], object]) -> list[float]:
    """Nanoseconds for one `work`, in each repeat after a warm-up."""
    times = []
    for _ in range(REPEATS + 1):
        start = time.perf_counter_ns()
        for _ in range(count):
            work()
        times.append((time.perf_counter_ns() - start) / count)
    return times[1:]


def print_ns(count: int, work: Callable[[], object]) -> None:
    print(*times_each(count, work), sep="\n", flush=True)


def print_gbps(work: Callable[[], object]) -> None:
    print(*(BLOCK_BYTES / ns for ns in times_each(2, work)), sep="\n", flush=True)


def print_tensor_calls(total: Callable[[Any, int], int]) -> None:
    """`total(array, step)` has an actor sum every `step`th element of a 64 MiB argument."""
    import numpy as np

    array, step = np.arange(8 << 20, dtype=np.int64), 1 << 16
    assert total(array, 1) == array.sum()

    def call() -> None:
        array[::step] += 1
        assert total(array, step) == array[::step].sum()

    print_ns(10, call)
