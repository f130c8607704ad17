"""A controller syncs its weights to two generators. The hub needs no address and no secret."""

import covey
import numpy as np
from covey.actor import Actor, endpoint, this_host


class Generator(Actor):
    def __init__(self, hub: covey.Hub) -> None:
        self.weights = np.zeros(1000, np.float16)
        self.subscriber = hub.subscriber({"w": self.weights})

    @endpoint
    def generate(self, version: int) -> float:
        self.subscriber.update(version)
        return float(self.weights[0])


hub, weights = covey.Hub(), np.zeros(1000, np.float32)
generators = this_host().spawn_procs({"gpus": 2}).spawn("generators", Generator, hub)
publisher = hub.publisher({"w": weights})
for version in (1, 2, 3):
    weights += 1
    results = generators.generate.call(version)
    publisher.publish(version, subscribers=2)
    print(list(results.get().values()))
