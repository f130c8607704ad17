"""Four trainer procs take one step, and the controller prints each one's loss."""

from covey.actor import Actor, current_rank, endpoint, this_host


class Trainer(Actor):
    def __init__(self, rate: float) -> None:
        self.rate = rate
        self.rank = current_rank().rank

    @endpoint
    async def step(self, batch: list[float]) -> float:
        return self.rate * sum(batch) / (1 + self.rank)


procs = this_host().spawn_procs({"gpus": 4})
trainers = procs.spawn("trainers", Trainer, rate=2.0)
losses = trainers.step.call([1.0, 2.0, 3.0]).get()
for point, loss in losses:
    print(point, loss)
print(trainers.slice(gpus=3).step.call_one([2.0]).get())
