"""Generators play a bandit, a buffer keeps their episodes, and a learner improves the policy."""

import asyncio
import math
import random

from covey.actor import Actor, concurrent_endpoint, current_rank, endpoint, job_hosts

PAYOUTS = [0.1, 0.2, 0.9, 0.3]
Episode = tuple[int, float]  # the arm, and its reward


class Buffer(Actor):
    def __init__(self) -> None:
        self.episodes: asyncio.Queue[Episode] = asyncio.Queue()

    @endpoint
    async def add(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            self.episodes.put_nowait(episode)

    @concurrent_endpoint  # so that `add` can run while this waits
    async def take(self, count: int) -> list[Episode]:
        return [await self.episodes.get() for _ in range(count)]


class Generator(Actor):
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.random = random.Random(current_rank().rank)

    @endpoint
    def play(self, policy: list[float], count: int) -> None:
        arms = self.random.choices(range(len(policy)), policy, k=count)
        rewards = [float(self.random.random() < PAYOUTS[arm]) for arm in arms]
        self.buffer.add.broadcast(list(zip(arms, rewards, strict=True)))


class Learner(Actor):
    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        self.logits = [0.0] * len(PAYOUTS)

    @endpoint
    async def step(self, count: int) -> list[float]:
        batch = await self.buffer.take.call_one(count)
        mean = sum(reward for _, reward in batch) / count
        for arm, reward in batch:
            self.logits[arm] += 4 * (reward - mean) / count
        weights = [math.exp(logit) for logit in self.logits]
        return [weight / sum(weights) for weight in weights]


async def main() -> None:
    hosts = job_hosts()
    head = hosts.slice(hosts=0).spawn_procs()
    buffer = head.spawn("buffer", Buffer)
    learner = head.spawn("learner", Learner, buffer)
    generators = hosts.spawn_procs({"gpus": 2}).spawn("generators", Generator, buffer)

    policy = [1 / len(PAYOUTS)] * len(PAYOUTS)
    for _ in range(30):
        generators.play.broadcast(policy, 32)
        policy = await learner.step.call_one(32 * generators.size())
    print("the best arm is", policy.index(max(policy)))


asyncio.run(main())
