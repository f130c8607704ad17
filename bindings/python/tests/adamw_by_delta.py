"""A controller for test hosts: a real model trains on the first, and its copies serve on the rest.

Usage: adamw_by_delta.py MODEL_FOLDER STEPS
"""

import os
import signal
import sys
import zlib

import covey
import covey.actor
from covey.actor import Actor, endpoint, job_hosts

FOLDER, STEPS = sys.argv[1], int(sys.argv[2])
TEXT = "An actor runtime keeps each failure in its place, and tells the one who can mend it. " * 9
PATIENCE = 300


def checksums(model):
    import torch

    return {
        name: zlib.crc32(tensor.bfloat16().view(torch.uint8).numpy())
        for name, tensor in model.named_parameters()
        for tensor in [tensor.detach()]
    }


class Trainer(Actor):
    def __init__(self, hub):
        import torch
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.float32)
        self.tokens = transformers.AutoTokenizer.from_pretrained(FOLDER)(TEXT).input_ids
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6, fused=True)
        self.publisher = hub.publisher(self.model)

    @endpoint
    def step(self, number):
        import torch

        batch = torch.tensor([self.tokens[number : number + 8]])
        self.model(batch, labels=batch).loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad(set_to_none=False)
        return checksums(self.model)

    @endpoint
    def publish(self, version, subscribers):
        self.publisher.publish(version, subscribers=subscribers, timeout=PATIENCE)


class Generator(Actor):
    def __init__(self, hub):
        import torch
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.bfloat16)
        for parameter in self.model.parameters():
            parameter.data = torch.zeros_like(parameter)
        self.subscriber = hub.subscriber(self.model)

    @endpoint
    def update(self, version):
        assert self.subscriber.update(version, timeout=PATIENCE) == version
        self.subscriber.verify()
        return self.subscriber.report(), checksums(self.model)

    @endpoint
    def die_in_an_update(self, version):
        self.subscriber.update_async(version)
        os.kill(os.getpid(), signal.SIGKILL)

    @endpoint
    def verify_with_a_flipped_bit(self, name):
        import torch

        self.model.get_parameter(name).data.view(torch.int16)[7, 7] ^= 1
        try:
            self.subscriber.verify()
        except covey.Error as error:
            return error


covey.actor.unhandled_fault_hook = lambda failure: None
hub, hosts = covey.Hub(), job_hosts()
trainer = hosts.slice(hosts=0).spawn_procs().spawn("trainer", Trainer, hub)
generators = hosts.slice(hosts=slice(1, None)).spawn_procs().spawn("generators", Generator, hub)
count = generators.size()
new = set(range(count))  # those that hold no version
whole_bytes, delta_bytes = 0, []

for version in range(1, STEPS + 1):
    wanted = trainer.step.call_one(version).get()
    victim = version // 15 % count if version % 15 == 0 else None
    alive = [rank for rank in range(count) if rank != victim]
    publishing = trainer.publish.call_one(version, len(alive))
    if victim is not None:
        dying = generators.slice(hosts=victim).die_in_an_update.try_call(version)
    updates = {rank: generators.slice(hosts=rank).update.call_one(version) for rank in alive}
    for rank, update in updates.items():
        report, got = update.get()
        assert got == wanted, f"rank {rank} differs at step {version}"
        assert report.backend == "tcp" and report.delta == (rank not in new), (version, report)
        if report.delta:
            delta_bytes.append(report.bytes)
        else:
            whole_bytes = report.bytes
    publishing.get()
    new = set()
    if victim is not None:
        dying.get()
        generators.respawn(victim)
        new.add(victim)

assert max(delta_bytes) < whole_bytes / 10
print(
    f"{len(delta_bytes)} deltas of {sum(delta_bytes) // len(delta_bytes)} bytes, of {whole_bytes}"
)
flipped = "model.layers.7.mlp.up_proj.weight"
print(generators.slice(hosts=0).verify_with_a_flipped_bit.call_one(flipped).get())
