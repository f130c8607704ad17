"""Usage: gpu_cast.py covey|cast [cpu]

The milliseconds in which 2 G weights go from fp32 to bf16 on one GPU. With `covey` they go to
another process, and `cast` is PyTorch's copy_() within one. `cpu` tries it out on a few weights.
"""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from ranks import meet, run_ranks

TENSORS, ROUNDS, WARM_UP = 32, 23, 3


def weights(device: str, dtype: Any) -> dict[str, Any]:
    size = 1 << (26 if device == "cuda" else 12)
    torch.manual_seed(0)
    return {f"w{i}": torch.randn(size, device=device).to(dtype) for i in range(TENSORS)}


def settle(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def negate(state: dict[str, Any], device: str) -> None:
    for tensor in state.values():
        tensor.neg_()
    settle(device)


def print_time(version: int, start: float) -> None:
    if version > WARM_UP:
        print((time.perf_counter() - start) * 1e3, flush=True)


def cast(device: str) -> None:
    trained, serving = weights(device, torch.float32), weights(device, torch.bfloat16)
    for version in range(1, ROUNDS + 1):
        negate(trained, device)
        start = time.perf_counter()
        for name, tensor in serving.items():
            tensor.copy_(trained[name])
        settle(device)
        print_time(version, start)


def sync(rank: int, barrier: Any, folder: Path, device: str) -> None:
    state = weights(device, torch.bfloat16 if rank else torch.float32)
    hub = meet(rank, barrier, folder)
    end = hub.subscriber(state) if rank else hub.publisher(state)
    for version in range(1, ROUNDS + 1):
        if rank:
            updating = end.update_async(version)
            barrier.wait()
            updating.wait()
        else:
            negate(state, device)
            barrier.wait()
            start = time.perf_counter()
            end.publish(version, subscribers=1)
            print_time(version, start)
    for name, first in weights(device, torch.bfloat16).items() if rank else ():
        assert torch.equal(state[name], first * (-1) ** ROUNDS), name


if __name__ == "__main__":
    where = sys.argv[2] if len(sys.argv) > 2 else "cuda"
    if sys.argv[1] == "covey":
        run_ranks(2, sync, where)
    else:
        cast(where)
