"""An engine keeps q, k and v in one tensor. Covey learns that from the engine's own loader."""

from collections.abc import Iterable

import covey
import torch


class Engine:
    def __init__(self) -> None:
        self.qkv = torch.zeros(4, 8, dtype=torch.bfloat16)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        parts = dict(zip("qkv", self.qkv.split([2, 1, 1]), strict=True))
        for name, weight in weights:
            if name in parts:
                parts[name].copy_(weight)


rows = {"q": 2, "k": 1, "v": 1, "lm_head": 5}
trained = {name: torch.full((rows[name], 8), i + 1.0) for i, name in enumerate(rows)}
hub, engine = covey.Hub(), Engine()
publisher = hub.publisher(trained)

layout = covey.record_layout(engine.load_weights, hub.catalog())
subscriber = hub.subscriber(layout)

updating = subscriber.update_async()
publisher.publish(1, subscribers=1)
updating.wait()
print(engine.qkv[:, 0].tolist(), publisher.untaken())
