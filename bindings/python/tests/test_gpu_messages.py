"""GPU tensors in actors' messages and in covey.rdma. Only the two procs import PyTorch."""

import importlib.util
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import pytest
from carriers import Carrier, held
from covey import actor
from covey.actor import tensor_usage, this_host
from covey.rdma import RDMABuffer

from actors import eventually

if not (os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")):
    pytest.skip("needs a GPU and PyTorch", allow_module_level=True)

Pair = tuple[Carrier, Carrier]

BUSY = 400_000_000  # GPU cycles: a fifth of a second
GIB = 1 << 30


def torch() -> Any:
    return importlib.import_module("torch")


@pytest.fixture(scope="module", params=[False, True], ids=["caching", "expandable"])
def running(request: pytest.FixtureRequest) -> Iterator[Pair]:
    setting = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{request.param}"}
    command = actor.default_bootstrap_cmd().with_env(setting)
    procs = this_host().spawn_procs({"procs": 2}, bootstrap_command=command)
    mesh = procs.spawn("gpu", Carrier)
    mesh.run.call(lambda: torch().ones(1, device="cuda").item()).get()
    yield mesh.slice(procs=0), mesh.slice(procs=1)
    procs.stop().get()


@pytest.fixture
def pair(running: Pair) -> Iterator[Pair]:
    yield running
    eventually(lambda: not any(each.run.call_one(held).get() for each in running))


def noise(size: int, seed: int) -> Any:
    generator = torch().Generator("cuda").manual_seed(seed)
    return torch().randint(0, 256, [size], generator=generator, dtype=torch().uint8, device="cuda")


def assortment() -> dict[str, Any]:
    t, values = torch(), noise(1 << 22, 1).float().reshape(2048, 2048)
    return {
        "bf16": values.bfloat16(),
        "fp8": values.to(t.float8_e4m3fn),
        "bool": values > 99,
        "transposed": values.T,
        "gaps": values[1::3, 5:77],
        "odd": noise(1001, 2)[1:],
        "scalar": values.sum(),
        "empty": values[:0],
        "parameter": t.nn.Parameter(values.clone()),
        "host": values.cpu(),
    }


def check_assortment(got: dict[str, Any]) -> list[tuple[str, str]]:
    for name, wanted in assortment().items():
        seen = got[name]
        assert (type(seen), seen.device, seen.dtype) == (type(wanted), wanted.device, wanted.dtype)
        assert seen.shape == wanted.shape and torch().equal(seen.float(), wanted.float()), name
    return [(route.backend, route.path.split()[0]) for route in tensor_usage().routes]


UNSTAGED = [("shm", "direct"), ("cuda", "direct")]


def test_arguments_and_results_arrive_whole_and_are_not_staged(pair: Pair) -> None:
    first, second = pair

    def send() -> Any:
        routes = second.run.call_one(check_assortment, assortment()).get()
        return routes, check_assortment(second.run.call_one(assortment).get())

    assert first.run.call_one(send).get() == (UNSTAGED, UNSTAGED)


def test_a_forwarded_result_needs_no_gpu_in_the_controller(pair: Pair) -> None:
    first, second = pair
    made = first.run.call_one(assortment)
    assert second.run.call_one(check_assortment, made).get() == UNSTAGED
    assert "cuda" not in [route.backend for route in tensor_usage().routes]


@pytest.mark.parametrize("side_stream", [False, True])
def test_the_snapshot_is_in_stream_order(pair: Pair, side_stream: bool) -> None:
    first, second = pair

    def send() -> Any:
        t = torch()
        with t.cuda.stream(t.cuda.Stream() if side_stream else None):
            tensor = t.zeros(1 << 24, device="cuda")
            t.cuda._sleep(BUSY)
            tensor.fill_(1)
            call = second.run.call_one(lambda got: got.unique().tolist(), tensor)
            tensor.fill_(2)
        return call.get()

    assert first.run.call_one(send).get() == [1]


def test_the_fetch_waits_for_kernels_that_still_use_recycled_memory(pair: Pair) -> None:
    first, second = pair

    def leave_work_on_freed_memory() -> int:
        t = torch()
        t.cuda.empty_cache()
        freed = t.empty(1 << 24, device="cuda").fill_(0)
        t.cuda._sleep(BUSY)
        return int(freed.fill_(-1).data_ptr())

    def send() -> Any:
        tensor = torch().ones(1 << 24, device="cuda")
        second.keep.call_one(tensor).get(), second.keep.call_one(None).get()  # warms the path up
        freed = second.run.call_one(leave_work_on_freed_memory)
        seen = second.run.call_one(lambda got: (got.data_ptr(), got.unique().tolist()), tensor)
        return freed.get(), seen.get()

    address, seen = first.run.call_one(send).get()
    assert seen == (address, [1])


def test_rdma_buffers_on_the_gpu_follow_the_stream(pair: Pair) -> None:
    first, second = pair

    def lend(self: Carrier) -> RDMABuffer:
        self.kept = torch().zeros(1 << 20, dtype=torch().uint8, device="cuda")
        torch().cuda._sleep(BUSY)
        return RDMABuffer(self.kept.copy_(noise(1 << 20, 3)))

    def use(buffer: RDMABuffer) -> None:
        t = torch()
        for device in ("cuda", "cpu"):
            got = t.empty(1 << 20, dtype=t.uint8, device=device)
            buffer.read_into(got).get()
            assert t.equal(got.cuda(), noise(1 << 20, 3))
        with t.cuda.stream(t.cuda.Stream()):
            source, later = noise(1 << 20, 0), noise(1 << 20, 4)
            t.cuda._sleep(BUSY)
            buffer.write_from(source.copy_(later)).get()
        buffer.drop().get()

    second.run.call_one(use, first.run_on_self.call_one(lend)).get()
    assert first.run_on_self.call_one(lambda self: self.kept.equal(noise(1 << 20, 4))).get()


def test_a_gibibyte_passes_through_memory_that_is_reused_and_then_freed(pair: Pair) -> None:
    """It also prints its speed, as a share of a device copy's."""
    first, second = pair

    def median_seconds(work: Any) -> float:
        times = []
        for _ in range(40):
            began = time.perf_counter()
            work()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    def measure() -> tuple[float, float]:
        t, tensor, other = torch(), noise(GIB, 5), noise(GIB, 6)
        copy = median_seconds(lambda: (other.copy_(tensor), t.cuda.synchronize()))
        call = median_seconds(lambda: second.keep.call_one(tensor).get())
        assert GIB <= tensor_usage().allocated < 3 * GIB
        return copy, call

    copy, call = first.run.call_one(measure).get()
    print(
        f"1 GiB: a device copy {copy * 1e3:.2f} ms, a call {call * 1e3:.2f} ms: {copy / call:.2f}"
    )
    assert second.run_on_self.call_one(lambda self: self.kept.equal(noise(GIB, 5))).get()
    eventually(lambda: first.run.call_one(lambda: tensor_usage().allocated).get() == 0)
