"""Usage: sync_fsdp2.py covey|gloo MODEL_FOLDER

The milliseconds in which a model goes from fp32 on two FSDP2 ranks to bf16 on two tensor-parallel
ranks. With gloo, each tensor is gathered, cast, broadcast and loaded, as RL frameworks do.
"""

import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from ranks import meet, run_ranks
from timing import REPEATS, require_isolation
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

Sync = Callable[[int], object]


def shard_for_training(model: Any, mesh: Any) -> None:
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)


def shard_for_serving(model: Any, mesh: Any) -> None:
    parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
    model.lm_head.weight = model.model.embed_tokens.weight
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            by_rows = name.endswith(("o_proj", "down_proj"))
            parallelize_module(module, mesh, RowwiseParallel() if by_rows else ColwiseParallel())


def by_gloo(model: Any, rank: int) -> Sync:
    group = dist.new_group([0, 2, 3])

    def sync(_version: int) -> None:
        for _, parameter in sorted(model.named_parameters()):
            if rank < 2:
                whole = parameter.full_tensor()
                if rank == 0:
                    dist.broadcast(whole.bfloat16(), 0, group)
                continue
            whole = torch.empty(parameter.shape, dtype=torch.bfloat16)
            dist.broadcast(whole, 0, group)
            if isinstance(parameter, DTensor):
                mine = whole.chunk(2, parameter.placements[0].dim)[rank - 2]
                parameter.to_local().copy_(mine)
            else:
                parameter.copy_(whole)

    return sync


def by_covey(model: Any, rank: int, hub: Any, group: Any) -> Sync:
    if rank >= 2:
        subscriber = hub.subscriber(model, process_group=group)
        return lambda version: subscriber.update(version)
    publisher = hub.publisher(model, process_group=group)
    return lambda version: publisher.publish(version, subscribers=2)


@torch.no_grad()  # type: ignore[untyped-decorator]
def main(rank: int, barrier: Any, folder: Path, contender: str, path: str) -> None:
    torch.set_num_threads(1)  # as torchrun sets it
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("role", "ranks"))["ranks"]
    load = transformers.AutoModelForCausalLM.from_pretrained
    model = load(path, dtype=torch.float32 if rank < 2 else torch.bfloat16)
    (shard_for_training if rank < 2 else shard_for_serving)(model, mesh)
    if contender == "gloo":
        sync = by_gloo(model, rank)
    else:
        sync = by_covey(model, rank, meet(rank, barrier, folder), mesh.get_group())

    versions = range(1, 2 * REPEATS + 2)
    for version in versions:
        for parameter in model.parameters() if rank < 2 else ():
            parameter.mul_(1.01)
        barrier.wait()
        start = time.perf_counter()
        sync(version)
        barrier.wait()
        if rank == 0 and version > 1:
            print((time.perf_counter() - start) * 1e3, flush=True)

    for name, wanted in load(path, dtype=torch.float32).named_parameters() if rank >= 2 else ():
        for _ in versions:
            wanted.mul_(1.01)
        got = model.get_parameter(name)
        if isinstance(got, DTensor):
            wanted = distribute_tensor(wanted, mesh, got.placements, src_data_rank=None).to_local()
            got = got.to_local()
        assert torch.equal(got, wanted.bfloat16()), name


if __name__ == "__main__":
    require_isolation()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    run_ranks(4, main, *sys.argv[1:])
