"""Three ranks fit a line. `data_parallel.py 70` kills one in step 70, and gets the same fit."""

import os
import signal
import sys

import covey
import numpy
from covey.actor import Actor, ActorError, SupervisionError, context, endpoint, this_host


def gradient_at(weights: numpy.ndarray, seed: int) -> numpy.ndarray:
    inputs = numpy.random.default_rng(seed).normal(size=(16, 3))
    return numpy.asarray(inputs.T @ (inputs @ weights - inputs @ [1, -2, 3]) / 16)


def crash_once() -> None:
    me = context().actor_instance
    if me.rank.rank == 1 and not me.restarts:
        os.kill(os.getpid(), signal.SIGKILL)


class Trainer(Actor):
    def __init__(self) -> None:
        self.weights = numpy.zeros(3)
        self.step = 0

    @endpoint
    def train(self, steps: int, crash_at: int) -> list[float]:
        with covey.Group() as group:
            self.step = group.catch_up(self.weights, self.step)
            while self.step < steps:
                gradient = gradient_at(self.weights, seed=self.step * group.size + group.rank)
                if self.step == crash_at:
                    crash_once()
                group.all_reduce(gradient, "mean")
                self.weights -= 0.05 * gradient
                self.step += 1
        return [round(float(weight), 8) for weight in self.weights]


def is_loss(error: Exception) -> bool:
    """The controller may hear of a death from the dead rank, or first from a survivor."""
    cause = error.exception if isinstance(error, ActorError) else error
    lost = covey.Status.PEER_LOST, covey.Status.NOT_DELIVERED
    return isinstance(cause, covey.Error | SupervisionError) and cause.status in lost


crash_at = int(sys.argv[1]) if len(sys.argv) > 1 else -1
procs = this_host().spawn_procs({"procs": 3})
trainers = procs.with_options(restarts=3).spawn("trainers", Trainer)
for tries_left in reversed(range(20)):
    try:
        print(trainers.train.call(100, crash_at).get().item(procs=1))
        break
    except (ActorError, SupervisionError) as error:
        if not (tries_left and is_loss(error)):
            raise
