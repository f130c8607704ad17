"""The official vLLM, filled from two FSDP2 ranks through its own weight-transfer API."""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import covey
import models
import pytest
import requests
import torch
import torch.distributed as dist
import transformers
from covey.vllm import CoveyTrainerInitInfo
from vllm.distributed.weight_transfer import ModuleSource, WeightTransferTrainerFactory, base
from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

PORT = 8123  # the tests have a network of their own
URL = f"http://127.0.0.1:{PORT}"


@contextlib.contextmanager
def serving(model, *flags):
    """On dummy weights. The backend's name is the only flag that concerns Covey."""
    command = [Path(sys.executable).with_name("vllm"), "serve", model, "--port", str(PORT), *flags]
    command += ["--host=127.0.0.1", "--load-format=dummy", "--dtype=bfloat16", "--enforce-eager"]
    command += ["--max-model-len=128", "--max-num-seqs=4", f"--kv-cache-memory-bytes={32 << 20}"]
    command += ["--no-enable-prefix-caching", '--weight-transfer-config={"backend":"covey"}']
    inherited = ("PATH", "HOME", "PYTHONPATH", "HF_", "VLLM_", "TORCH_COMPILE", "TORCHDYNAMO")
    inherited += ("GLOO_", "OMP_", "DO_NOT_TRACK")  # and nothing of the trainer's job
    environment = {name: value for name, value in os.environ.items() if name.startswith(inherited)}
    environment["VLLM_SERVER_DEV_MODE"] = "1"
    with subprocess.Popen(command, env=environment, start_new_session=True) as server:
        try:
            while not is_listening():
                assert server.poll() is None, "vLLM did not start"
                time.sleep(0.2)
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def is_listening():
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", PORT)):
        return requests.get(f"{URL}/health").ok


def on_rank_0(manager):
    return manager if dist.get_rank() == 0 else contextlib.nullcontext()


def post(route, **body):
    response = requests.post(f"{URL}/{route}", json=body)
    assert response.ok, response.text
    return response.json()


def complete(prompt):
    reply = post("v1/completions", prompt=prompt, max_tokens=4, temperature=0)
    return reply["choices"][0]["text"]


def probe(method, *arguments):
    return post("collective_rpc", method=method, args=arguments)["results"]


def trainer(source, **options):
    return WeightTransferTrainerFactory.trainer_init(
        CoveyTrainerInitInfo(rank=dist.get_rank(), **options),
        client=HTTPVLLMWeightSyncClient(URL),
        source=source,
    )


def serve_the_real_model():
    dist.init_process_group("gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(models.REAL, dtype=torch.float32)
    models.sharded(model)
    models.forbid_gathers()
    with on_rank_0(serving(models.REAL)):
        before = dist.get_rank() or complete("The capital of France is")
        engine = trainer(ModuleSource(model))
        dist.get_rank() or post("pause?mode=wait")
        engine.send_weights()
        dist.get_rank() or post("resume")
        dist.barrier()
        after = complete("The capital of France is")
        print(f"before: {before!r}; after: {after!r}")
        assert "Paris" in after and "Paris" not in str(before)
        dist.barrier()
    engine.shutdown()


def test_a_server_on_dummy_weights_answers_sensibly_after_a_sync(torchrun):
    torchrun(serve_the_real_model)


class Pieces(base.WeightSource):
    """As a trainer without DTensors would write one. All its pieces pass through one buffer."""

    def __init__(self, model, without=None):
        self.parameters = {n: p for n, p in model.named_parameters() if n != without}

    @functools.cached_property
    def metadata(self):
        cut = {"owners": (0, 1), "placements": (base.Shard(0),)}
        return [base.ParamMeta(n, p.dtype, p.shape, **cut) for n, p in self.parameters.items()]

    def iter_local(self):
        buffer = torch.empty(1 << 20)
        for name, parameter in self.parameters.items():
            local = parameter.to_local()
            yield name, buffer[: local.numel()].view(local.shape).copy_(local)


def compare_with_ordinary_loads(kind, folder):
    dist.init_process_group("gloo")
    model = models.sharded(models.tiny(kind, 1))
    models.forbid_gathers()
    flags = ["--tensor-parallel-size=2", "--skip-tokenizer-init"]
    flags += ["--worker-extension-cls=vllm_probe.Probe"]

    def sync_and_compare(engine, version):
        models.set_version(model, kind, version)
        engine.send_weights()
        for worker in [] if dist.get_rank() else probe("compare", f"{folder}/{version}"):
            compared, different = json.loads(worker)
            assert compared > 10 and not different, different

    with on_rank_0(serving(f"{folder}/1", *flags)):
        engine = trainer(ModuleSource(model), verify=True, delta=True)
        sync_and_compare(engine, 1)
        sync_and_compare(engine, 2)
        sync_and_compare(engine, 2)  # no change, though vLLM has repacked what it got
        dist.barrier()

    with pytest.raises((requests.ConnectionError, covey.Error), match="onnection"):
        engine.send_weights()

    with on_rank_0(serving(f"{folder}/1", *flags)):
        sync_and_compare(engine, 1)  # the server catches up
        engine.shutdown()

        engine = trainer(Pieces(model, without="model.layers.1.self_attn.k_proj.weight"))
        with pytest.raises((requests.HTTPError, covey.Error), match="500"):
            engine.send_weights()
        engine.shutdown()

        engine = trainer(Pieces(model))  # and follows a new trainer
        if dist.get_rank() == 0:  # as if its predecessor had died in an update
            post("start_weight_update")
        sync_and_compare(engine, 2)
        dist.barrier()
    engine.shutdown()


@pytest.mark.parametrize("kind", models.CONFIGS)
def test_tensor_parallel_workers_get_what_an_ordinary_load_gives(torchrun, tmp_path, capfd, kind):
    for version in 1, 2:
        models.tiny(kind, version).to(torch.bfloat16).save_pretrained(tmp_path / str(version))
    torchrun(compare_with_ordinary_loads, kind, str(tmp_path))
    assert "dummy values: ['model.layers.1.self_attn.qkv_proj.weight']" in "".join(
        capfd.readouterr()
    )
