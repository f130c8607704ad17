"""One PyTorch rank on each host. One dies in a step; it is replaced, and the sum goes on."""

import datetime
import os
import signal
import socket

import covey.actor
from covey.actor import Actor, SupervisionError, context, current_rank, endpoint, job_hosts


class Trainer(Actor):
    def __init__(self) -> None:
        import torch  # here, so that the controller does without

        self.total = torch.zeros(1)

    @endpoint
    def open_store(self) -> tuple[str, int]:
        import torch.distributed as dist

        host = socket.gethostname()
        self.store = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False)
        return host, self.store.port

    @endpoint
    def join(self, host: str, port: int) -> None:
        import torch.distributed as dist

        me, patience = current_rank(), datetime.timedelta(seconds=120)
        store = dist.TCPStore(host, port, timeout=patience)
        dist.init_process_group(
            "gloo", store=store, rank=me.rank, world_size=me.extent.nelements, timeout=patience
        )

    @endpoint
    def step(self, number: int) -> float:
        import torch.distributed as dist

        me = context().actor_instance
        if number == 2 and me.rank.rank == me.rank.extent.nelements - 1 and not me.restarts:
            os.kill(os.getpid(), signal.SIGKILL)
        self.total.fill_(number * (me.rank.rank + 1))
        try:
            dist.all_reduce(self.total)
        except RuntimeError:
            dist.destroy_process_group()  # which also frees the ranks that wait for this one
            raise
        return float(self.total)


def form_group(trainers: Trainer) -> None:
    trainers.join.call(*trainers.slice(hosts=0).open_store.call_one().get()).get()


covey.actor.unhandled_fault_hook = lambda failure: None
trainers = job_hosts().spawn_procs().spawn("trainers", Trainer)
form_group(trainers)
step = 1
while step <= 3:
    results = trainers.step.try_call(step).get()
    lost = [point.rank for point, result in results if isinstance(result, SupervisionError)]
    for rank in lost:
        print(f"step {step}: replacing rank {rank}")
        trainers.respawn(rank)
    if lost:
        form_group(trainers)
    else:
        print(f"step {step}: {list(results.values())}")
        step += 1
