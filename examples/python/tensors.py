"""Arrays pass between actors as arguments and results, and then through a registered buffer."""

from typing import Any

import numpy as np
from covey.actor import Actor, endpoint, this_host
from covey.rdma import RDMABuffer


class Generator(Actor):
    def __init__(self) -> None:
        self.weights = np.zeros(1_000_000, np.float32)

    @endpoint
    def roll_out(self, prompts: Any) -> dict[str, Any]:
        return {"rewards": prompts + self.weights}

    @endpoint
    def refresh(self, weights: RDMABuffer) -> None:
        weights.read_into(self.weights).get()


class Learner(Actor):
    def __init__(self) -> None:
        self.weights = np.zeros(1_000_000, np.float32)

    @endpoint
    def lend(self) -> RDMABuffer:
        return RDMABuffer(self.weights)

    @endpoint
    def step(self, batch: Any) -> float:
        self.weights += batch["rewards"] / 2
        return float(self.weights.mean())


generator = this_host().spawn_procs().spawn("generator", Generator)
learner = this_host().spawn_procs().spawn("learner", Learner)
weights = learner.lend.call_one().get()

prompts = np.ones(1_000_000, np.float32)
for _ in range(3):
    batch = generator.roll_out.call_one(prompts)
    prompts += 1  # the generator still gets the old values
    print(learner.step.call_one(batch).get())  # the batch goes straight to the learner
    generator.refresh.call_one(weights).get()
weights.drop().get()
