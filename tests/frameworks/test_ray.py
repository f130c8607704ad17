"""Ray's own actors pass tensors through covey.ray."""

import os
import subprocess
import sys
import time

import covey.ray
import models
import pytest
import ray
import torch
from ray.experimental.rdt.util import get_tensor_transport_manager

PATIENCE = 120


def odd_tensors():
    grid = torch.arange(24.0).view(4, 6)
    return {
        "transposed": grid.t(),
        "sliced": grid[1:, ::2],
        "same": grid,
        "twice": grid,
        "empty": torch.empty(0, 3),
        "scalar": torch.tensor(7, dtype=torch.int8),
        "column": grid[:1, 2],
        "flags": grid > 9,
        "conjugate": torch.complex(grid, -grid).conj(),
        "fp8": grid.to(torch.float8_e4m3fn),
        "trained": grid.clone().requires_grad_(),
    }


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert got[name].to(torch.complex128).equal(tensor.to(torch.complex128)), name


@ray.remote(enable_tensor_transport=True)
class Holder:
    @ray.method(tensor_transport="covey")
    def weights(self, version):
        return models.tiny("qwen3_moe", version).state_dict()

    @ray.method(tensor_transport="covey")
    def odd(self):
        return odd_tensors()

    @ray.method(tensor_transport="covey")
    def square(self):
        return torch.arange(9.0).view(3, 3)

    def check_weights(self, state, version):
        assert_same(state, models.tiny("qwen3_moe", version).state_dict())
        return get_tensor_transport_manager("COVEY")._transport().connected()

    def check_odd(self, tensors):
        assert_same(tensors, odd_tensors())

    def registered(self):
        return len(get_tensor_transport_manager("COVEY")._transport()._registered)


@pytest.fixture(scope="module", autouse=True)
def actors():
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
    yield Holder.remote(), Holder.remote()
    ray.shutdown()


def test_a_model_moves_between_actors_and_is_let_go_of(actors):
    trainer, generator = actors
    for version in 1, 2:
        weights = trainer.weights.remote(version)
        assert ray.get(generator.check_weights.remote(weights, version), timeout=PATIENCE)
    assert ray.get(trainer.registered.remote()) > 10
    assert ray.get(generator.registered.remote()) == 0
    del weights
    deadline = time.monotonic() + PATIENCE
    while ray.get(trainer.registered.remote()):
        assert time.monotonic() < deadline


def test_any_layout_and_dtype_arrives_whole(actors):
    odd = actors[0].odd.remote()
    ray.get(actors[1].check_odd.remote(odd), timeout=PATIENCE)
    assert_same(ray.get(odd, timeout=PATIENCE), odd_tensors())


def test_a_result_lands_in_the_tensor_that_was_given_for_it(actors):
    square, target = actors[0].square.remote(), torch.zeros(3, 3)
    ray.experimental.set_target_for_ref(square, [target])
    ray.get(square, timeout=PATIENCE)
    assert target.equal(torch.arange(9.0).view(3, 3))


def test_a_dead_owner_is_an_error_and_spares_the_reader(actors):
    doomed = Holder.remote()
    odd = doomed.odd.remote()
    ray.wait([odd], timeout=PATIENCE)
    pid = ray.get(doomed.__ray_call__.remote(lambda self: os.getpid()))
    ray.kill(doomed)
    while os.path.exists(f"/proc/{pid}"):
        time.sleep(0.05)
    with pytest.raises(ray.exceptions.RayError):
        ray.get(actors[1].check_odd.remote(odd), timeout=PATIENCE)
    ray.get(actors[1].check_odd.remote(actors[0].odd.remote()), timeout=PATIENCE)


@pytest.mark.parametrize(
    "change",
    [
        "del manager.CommunicatorMetadata",
        "manager.TensorTransportManager.abort_transport.__code__ = (lambda self, new: 0).__code__",
    ],
)
def test_an_interface_that_has_changed_is_named(change):
    program = f"import ray.experimental.rdt.tensor_transport_manager as manager; {change}"
    command = [sys.executable, "-c", f"{program}; import covey.ray"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert f"was tested with ray {covey.ray.RAY.tested}, and does not know" in result.stderr
