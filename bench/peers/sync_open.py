"""sync_open: the CPU seconds in which two processes open 37,000 tensors of 1 KiB and sync once."""

import time
from pathlib import Path
from typing import Any

import torch
from covey import Hub  # noqa: F401 (so that importing is not timed)
from ranks import meet, run_ranks, swap
from timing import REPEATS

TENSORS = 37_000


def main(rank: int, barrier: Any, folder: Path) -> None:
    names = [f"model.layers.{i // 400}.mlp.experts.{i % 400}.weight" for i in range(TENSORS)]
    for _ in range(REPEATS):
        values = [0 if rank else i % 251 for i in range(TENSORS)]
        state = {
            name: torch.full((16, 32), value, dtype=torch.bfloat16)
            for name, value in zip(names, values, strict=True)
        }
        barrier.wait()
        start = time.process_time()
        with meet(rank, barrier, folder) as hub:
            end = hub.subscriber(state) if rank else hub.publisher(state)
            if rank:
                end.update(1)
            else:
                end.publish(1, subscribers=1)
            barrier.wait()
            seconds = time.process_time() - start
        seconds += float(swap(rank, barrier, folder, seconds))
        if rank:
            got = torch.stack(list(state.values())).flatten(1)
            assert (got == (torch.arange(TENSORS) % 251)[:, None]).all()
            print(seconds, flush=True)


if __name__ == "__main__":
    run_ranks(2, main)
