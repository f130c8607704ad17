"""verl's own manager, workers and FSDP engine move a model through covey.verl.

Only the inference server, which needs a GPU, is replaced: by an adapter that keeps what it gets.
"""

import os
import types

import models
import pytest
import ray
import torch.distributed as dist
import verl_on_cpu  # noqa: F401
from verl.checkpoint_engine import (
    CheckpointEngineManager,
    CheckpointEngineRegistry,
    CheckpointEngineWorker,
)
from verl.single_controller.base import Worker
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig
from verl.workers.engine import FSDPEngine
from verl.workers.engine.fsdp.utils import unfuse_moe_params
from verl.workers.engine_workers import ActorRolloutRefWorker

KIND = "qwen3_moe"
BUCKET = 300_000  # bytes, so that there are several


def configuration(**options):
    return CheckpointEngineConfig(
        backend="covey", custom_backend_module="covey.verl", engine_kwargs={"covey": options}
    )


class Trainer(ActorRolloutRefWorker):
    """With a model of our own, but verl's update_weights() and its FSDP engine's exports."""

    def __init__(self):
        Worker.__init__(self)
        dist.init_process_group("gloo")
        engine = object.__new__(FSDPEngine)
        engine.module = models.sharded(models.tiny(KIND, 1))
        engine.model_config = types.SimpleNamespace(hf_config=engine.module.config, lora={})
        engine._uses_fsdp2_cpu_offload_policy = engine._is_offload_param = False
        engine._qat_enabled = False
        self.actor = types.SimpleNamespace(engine=engine)

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def configure(self, config, version, fsdp1=False):
        models.set_version(self.actor.engine.module, KIND, version)
        if fsdp1:
            self.actor.engine.module = models.tiny(KIND, version)  # at any rate, not FSDP2
        options = config.engine_kwargs["covey"]
        if not options.get("gather"):
            models.forbid_gathers()
        if not hasattr(self, "checkpoint_engine") or options != self.options:
            import_external_libs(config.custom_backend_module)
            self.options, self.checkpoint_engine = (
                options,
                CheckpointEngineRegistry.new(
                    config.backend, is_master=dist.get_rank() == 0, bucket_size=BUCKET, **options
                ),
            )


class Keeper:
    async def update_weights(self, weights, global_steps, wire_format):
        self.got = {name: tensor.clone() async for name, tensor in weights}


class Rollout(CheckpointEngineWorker):
    def __init__(self, config):
        super().__init__(types.SimpleNamespace(checkpoint_engine=config), None, Keeper())

    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def received(self):
        return self.server_adapter.got


class Replica:
    def __init__(self, size):
        self.group = group_of(Rollout, size, configuration())
        self.workers = self.group.workers

    async def nothing(self, **options):
        pass

    abort_all_requests = resume_generation = release_kv_cache = resume_kv_cache = nothing


def group_of(kind, size, *arguments):
    pool = RayResourcePool([size], use_gpu=False, max_colocate_count=1)
    return RayWorkerGroup(pool, RayClassWithInitArgs(ray.remote(kind), *arguments))


@pytest.fixture(scope="module")
def cluster():
    os.environ["VERL_USE_EXTERNAL_MODULES"] = "verl_on_cpu"
    ray.init(num_cpus=8, include_dashboard=False, object_store_memory=100 << 20)
    yield group_of(Trainer, 2), Replica(2)
    ray.shutdown()


def sync_and_compare(manager, config, version):
    manager.actor_wg.configure(config, version)
    manager.update_weights(global_steps=version)
    state = models.tiny(KIND, version).state_dict()
    expected = dict(unfuse_moe_params(state.items(), KIND))
    for got in (each for replica in manager.replicas for each in replica.group.received()):
        assert got.keys() == expected.keys()
        assert all(
            got[name].dtype == t.dtype and got[name].equal(t) for name, t in expected.items()
        )


def test_gathered_tensors_go_if_that_is_asked_for(cluster):
    config = configuration(gather=True)
    manager = CheckpointEngineManager(config, cluster[0], [cluster[1]])
    sync_and_compare(manager, config, 1)


def test_shards_reach_every_worker_of_replicas_that_come_and_go(cluster):
    trainers, replica = cluster
    manager = CheckpointEngineManager(configuration(), trainers, [replica])
    sync_and_compare(manager, configuration(), 2)
    manager.add_replicas([Replica(1)])
    sync_and_compare(manager, configuration(), 3)
    manager.remove_replicas([replica])
    sync_and_compare(manager, configuration(), 4)


def test_what_shards_cannot_carry_is_refused_by_name(cluster):
    trainers, replica = cluster
    manager = CheckpointEngineManager(configuration(), trainers, [replica])
    trainers.configure(configuration(), 5, fsdp1=True)
    with pytest.raises(ray.exceptions.RayTaskError, match=r"use the strategy fsdp2.*gather=true"):
        manager.update_weights(global_steps=5)
