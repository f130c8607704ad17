"""Usage: torchrun --nproc-per-node 2 fsdp_trainer.py HOST:PORT. See fsdp_generator.py."""

import sys

import covey
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

address = sys.argv[1]
dist.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Linear(33, 1))
fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)


def train_step() -> None:
    """The model learns to answer 7."""
    (model(torch.ones(8)) - 7).square().sum().mul(0.5).backward()
    optimizer.step()
    optimizer.zero_grad()


hub = covey.Hub(address, listen=dist.get_rank() == 0)
publisher = hub.publisher(model)
for version in range(1, 51):
    train_step()
    publisher.publish(version, subscribers=1)

dist.barrier()  # the hub is on rank 0, which must not leave first
dist.destroy_process_group()
