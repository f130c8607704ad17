"""Plain PyTorch DDP that saves when it is warned or told to stop, and resumes where it was.

It runs the same under either command:

    torchrun   --nproc-per-node 2 train.py --checkpoint state.pt
    covey exec --nproc-per-node 2 train.py --checkpoint state.pt
"""

import argparse
import hashlib
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, as DDP would, it keeps the process group for ever

parser = argparse.ArgumentParser()
parser.add_argument("--checkpoint", required=True, help="a file that every host can read")
parser.add_argument("--steps", type=int, default=300)
parser.add_argument("--pause", type=float, default=0, help="seconds to add to each step")
args = parser.parse_args()

# A handler only takes note. The ranks act together, between two steps.
received: set[int] = set()
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda got, _frame: received.add(got))

torch.set_num_threads(1)
torch.manual_seed(0)
dist.init_process_group("gloo")
rank = dist.get_rank()
network = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
model = torch.nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)


def say(text: str) -> None:
    if rank == 0:
        print(text, flush=True)


def compute_gradients(step: int) -> None:
    """The batch depends only on the step and the rank, so a resumed run sees the same data."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
    inputs = torch.randn(16, 8, generator=generator)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True)).backward()


def any_rank_got(number: int) -> bool:
    got = torch.tensor(int(number in received))
    dist.all_reduce(got, dist.ReduceOp.MAX)
    if got:
        received.discard(number)
    return bool(got)


def save(steps_done: int, reason: str) -> None:
    if rank == 0:
        state = {"step": steps_done, "model": network.state_dict(), "sgd": optimizer.state_dict()}
        torch.save(state, args.checkpoint + ".new")
        os.replace(args.checkpoint + ".new", args.checkpoint)
    say(f"saved step {steps_done} on {reason}")
    dist.barrier()


def leave() -> None:
    """DDP keeps gloo's threads alive, and one that is still busy as Python exits aborts it."""
    global model
    del model
    dist.destroy_process_group()


first = 0
if os.path.exists(args.checkpoint):
    state = torch.load(args.checkpoint)
    first = state["step"]
    network.load_state_dict(state["model"])
    optimizer.load_state_dict(state["sgd"])

# DDP reorders its gradients after the first pass, which changes how their sums round.
compute_gradients(first)
say(f"starting from step {first} with {dist.get_world_size()} ranks")

for step in range(first, args.steps):
    compute_gradients(step)
    optimizer.step()
    time.sleep(args.pause)
    if any_rank_got(signal.SIGTERM):
        save(step + 1, "SIGTERM")
        leave()
        sys.exit(128 + signal.SIGTERM)
    if any_rank_got(signal.SIGUSR1):
        save(step + 1, "SIGUSR1")

weights = torch.nn.utils.parameters_to_vector(network.parameters()).tolist()
say(f"weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]} after {args.steps} steps")
leave()
