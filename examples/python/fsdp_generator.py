"""Usage: python fsdp_generator.py HOST:PORT. It serves what fsdp_trainer.py learns, in bf16."""

import sys

import covey
import torch

address = sys.argv[1]
model = torch.nn.Sequential(torch.nn.Linear(8, 33), torch.nn.Linear(33, 1)).bfloat16()


def generate() -> None:
    print(f"version {subscriber.version} answers {model(torch.ones(8).bfloat16()).item():.0f}")


subscriber = covey.Hub(address).subscriber(model)
while subscriber.version < 50:
    subscriber.update(subscriber.version + 1)
    generate()
