"""A checkpoint engine for verl, named "covey". Importing this registers it: see docs/frameworks.md.

verl's rollout workers take whole tensors, one after another, and have no room for a whole model.
So a sync is cut into buckets, and each bucket is a model of its own at a hub that lasts one sync.
The trainer's ranks publish their shards of it, and each rollout worker subscribes to all of it.

A bucket goes to the hub as a function, since for a dictionary Covey would search the heap for the
module that it came from.
"""

import asyncio
import inspect
import itertools
import math
from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import ray
import torch

from ._errors import Error, Status
from ._hub import Hub
from ._invitation import Invitation, join_hub, start_hub
from ._plugins import Framework, own_address
from ._recorder import torch_form
from ._weights import Subscriber

VERL = Framework("verl", tested="0.9.1")

with VERL.importing():
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry
    from verl.utils.device import get_device_id

_LAST = "covey.last"  # an extra tensor, which marks a sync's last bucket

_Weights = Iterable[tuple[str, Any]]


def _refuse(what: str) -> Error:
    return Error(
        Status.NOT_IMPLEMENTED,
        f"{what}. Set checkpoint_engine.engine_kwargs.covey.gather=true to send what verl gathers",
    )


def _training_engine(checkpoint_engine: object) -> Any:
    """That of the worker which is calling; None in a rollout worker.

    verl hands it over only to the backend named delta_sharded, and that name also restricts how
    the rollout may be configured.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        worker = frame.f_locals.get("self")
        if getattr(worker, "__dict__", {}).get("checkpoint_engine") is checkpoint_engine:
            return getattr(getattr(worker, "actor", None), "engine", None)
    return None


def _shards(engine: Any) -> _Weights:
    """What verl would gather. Its own export of shards rounds them all to bf16, even those that a
    model keeps in fp32, such as an MoE router's bias.
    """
    with VERL.importing():
        from verl.utils.fsdp_utils import fsdp_version
        from verl.utils.model import convert_weight_keys
        from verl.workers.engine import FSDPEngine
    if engine is None:
        raise VERL.unknown("the trainer's worker has no actor.engine")
    if type(engine).get_per_tensor_param is not FSDPEngine.get_per_tensor_param:
        raise _refuse(f"{type(engine).__name__} converts its tensors as it gathers them")
    if fsdp_version(engine.module) != 2:
        raise _refuse("FSDP1 has no shards to give; use the strategy fsdp2")
    if engine._qat_enabled or hasattr(engine.module, "peft_config"):
        raise _refuse("verl quantises, and merges LoRA, only in gathered tensors")
    return list(convert_weight_keys(engine.module.state_dict(), engine.module).items())


def _buckets(weights: _Weights, limit: int) -> Iterator[dict[str, Any]]:
    """Cut by the whole tensors' sizes, so that every rank cuts alike."""
    bucket: dict[str, Any] = {}
    size = 0
    for name, tensor in weights:
        whole = math.prod(tensor.shape) * tensor.element_size()
        if bucket and size + whole > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += whole
    yield {**bucket, _LAST: torch.zeros(1, device="cpu")}


def _unfused(weights: _Weights, model_type: str | None) -> _Weights:
    """What verl does to an FSDP model's experts once it has gathered them."""
    if model_type is None:
        return weights
    with VERL.importing():
        from verl.workers.engine.fsdp.utils import unfuse_moe_params
    unfused: _Weights = unfuse_moe_params(weights, model_type)
    return unfused


@CheckpointEngineRegistry.register("covey")
class CoveyCheckpointEngine(CheckpointEngine):
    def __init__(
        self, bucket_size: int, is_master: bool = False, gather: bool = False, timeout: float = 300
    ) -> None:
        self._bucket_size, self._is_master = bucket_size, is_master
        self._gather, self._timeout = gather, timeout
        self._host = own_address(ray.util.get_node_ip_address())
        self._hub: Hub | None = None
        self._subscriber: Subscriber | None = None  # the last bucket's stays until finalize()

    def prepare(self) -> dict[str, Any]:
        self.finalize()  # verl does not after a sync that failed
        if not self._is_master:
            return {}
        self._hub, invitation = start_hub(self._host)
        engine = None if self._gather else _training_engine(self)
        return {
            "hub": invitation,
            "model_type": engine and engine.model_config.hf_config.model_type,
        }

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        shared = {**metadata[0], "trainers": actor_wg_world_size, "readers": rollout_world_size}

        def for_each(count: int) -> dict[str, list[Any]]:
            return {"rank": list(range(count)), **{k: [v] * count for k, v in shared.items()}}

        return for_each(actor_wg_world_size), for_each(rollout_world_size)

    def init_process_group(self, **kwargs: Any) -> None:
        self._topology = kwargs
        invitation: Invitation = kwargs["hub"]
        self._hub = self._hub or join_hub(invitation, self._host)

    def finalize(self) -> None:
        hub, self._hub, self._subscriber = self._hub, None, None
        if hub:
            hub.close()

    async def send_weights(self, weights: _Weights, global_steps: int | None = None) -> None:
        """`weights` gathers only if it is read."""
        assert self._hub
        rank, ranks, readers = (self._topology[key] for key in ("rank", "trainers", "readers"))
        try:
            if self._gather:  # copies, since verl may reuse or restore a tensor that it has given
                weights = ((name, tensor.detach().clone()) for name, tensor in weights)
            else:
                weights = _shards(_training_engine(self))
            for number, bucket in enumerate(_buckets(weights, self._bucket_size)):
                options: Any = {"model": str(number), "rank": rank, "ranks": ranks, "delta": False}
                with self._hub.publisher(bucket.copy, **options) as publisher:
                    await publisher.publish_async(1, subscribers=readers, timeout=self._timeout)
        except BaseException:
            self.finalize()  # which tells the rollout workers
            raise

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, Any]]:
        hub, subscriber = self._hub, None
        assert hub
        for model in map(str, itertools.count()):
            catalog = await asyncio.to_thread(hub.catalog, model, timeout=self._timeout)
            # The publish of the bucket before has ended now. Until then it counted this
            # subscriber, and other workers may have been reading from it.
            if subscriber:
                subscriber.close()
            bucket = {}
            for name, info in catalog.items():
                shape, kind = torch_form(name, info)
                bucket[name] = torch.empty(shape, dtype=kind, device=get_device_id())
            subscriber = self._subscriber = hub.subscriber(bucket.copy, model=model, delta=False)
            await subscriber.update_async(1, timeout=self._timeout)
            weights = ((name, tensor) for name, tensor in bucket.items() if name != _LAST)
            for pair in _unfused(weights, self._topology["model_type"]):
                yield pair
            if _LAST in bucket:
                return


VERL.check(CoveyCheckpointEngine)
