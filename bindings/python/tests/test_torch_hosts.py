"""A Python controller on test hosts. It needs root, as scripts/with-cluster does."""

import subprocess
import sys
from typing import Any

from actors import BUILD, ROOT


def test_an_all_reduce_goes_on_after_a_rank_is_replaced() -> None:
    cluster: list[Any] = [ROOT / "scripts/with-cluster", "3"]
    run: list[Any] = [BUILD / "launcher/covey", "run", "--hosts", "node[1-3]"]
    program: list[Any] = [sys.executable, ROOT / "examples/python/all_reduce.py"]
    printed = subprocess.check_output([*cluster, *run, *program], text=True, timeout=600)
    assert [line for line in printed.splitlines() if line.startswith("step")] == [
        "step 1: [6.0, 6.0, 6.0]",
        "step 2: replacing rank 2",
        "step 2: [12.0, 12.0, 12.0]",
        "step 3: [18.0, 18.0, 18.0]",
    ]


def test_tensors_buffers_and_the_elastic_environment_cross_hosts() -> None:
    source = """
import os, numpy as np
from actors import eventually
from carriers import Carrier, held
from covey.actor import job_hosts, tensor_usage
from covey.rdma import RDMABuffer
from covey.spmd import setup_torch_elastic_env

procs = job_hosts().spawn_procs({"gpus": 1})
mesh = procs.spawn("carriers", Carrier)
first, second = mesh.slice(hosts=0), mesh.slice(hosts=1)
array = np.arange(1 << 20)
assert all((each == array).all() for each in mesh.echo.call(array).get().values())
check = lambda got: (bool((got == array).all()), tensor_usage().routes[0].backend)
print(*second.run.call_one(check, first.echo.call_one(array)).get())
buffer = first.run.call_one(lambda: RDMABuffer(np.zeros(1 << 20, int))).get()
second.run.call_one(lambda: buffer.write_from(array).get()).get()
got = np.empty_like(array)
buffer.read_into(got).get()
print((got == array).all(), buffer.drop().get())
setup_torch_elastic_env(procs)
variables = second.run.call_one(lambda: dict(os.environ)).get()
print(variables["GROUP_RANK"], variables["LOCAL_RANK"], variables["MASTER_ADDR"][:4] != "127.")
eventually(lambda: not held() and not any(mesh.run.call(held).get().values()))
"""
    cluster: list[Any] = [ROOT / "scripts/with-cluster", "2"]
    run: list[Any] = [BUILD / "launcher/covey", "run", "--hosts", "node[1-2]"]
    command = [*cluster, *run, sys.executable, "-c", source]
    folder = ROOT / "bindings/python/tests"
    printed = subprocess.check_output(command, cwd=folder, text=True, timeout=600)
    assert printed.splitlines() == ["True tcp", "True None", "1 0 True"]


def test_fifty_adamw_steps_go_by_delta_while_generators_are_replaced() -> None:
    import huggingface_hub

    folder = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"]
    )
    cluster: list[Any] = [ROOT / "scripts/with-cluster", "3"]
    run: list[Any] = [BUILD / "launcher/covey", "run", "--hosts", "node[1-3]"]
    program: list[Any] = [sys.executable, ROOT / "bindings/python/tests/adamw_by_delta.py"]
    printed = subprocess.check_output(
        [*cluster, *run, *program, folder, "50"], text=True, timeout=900
    )
    deltas, verdict = printed.splitlines()[-2:]
    # Each of two generators starts with a whole copy. Three die, miss a step, and start again.
    assert deltas.startswith(f"{2 * 49 - 3 * 2} deltas")
    assert '"model.layers.7.mlp.up_proj.weight"' in verdict and verdict.endswith("[CORRUPT]")
