"""Groups of two ranks that share one GPU. Only the procs import PyTorch."""

import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import pytest
from covey import Group
from covey.actor import this_host
from members import assert_refused, each

from actors import PATIENCE, Sync

if not (os.path.exists("/dev/nvidiactl") and importlib.util.find_spec("torch")):
    pytest.skip("needs a GPU and PyTorch", allow_module_level=True)

BUSY = 400_000_000  # GPU cycles: a fifth of a second


def torch() -> Any:
    return importlib.import_module("torch")


@pytest.fixture(scope="module")
def pair() -> Iterator[Any]:
    procs = this_host().spawn_procs({"procs": 2})
    mesh = procs.spawn("pair", Sync)
    mesh.run.call(lambda _: torch().ones(1, device="cuda").item()).get()
    yield mesh
    procs.stop().get(PATIENCE)


def test_collectives_follow_the_current_stream(pair: Any) -> None:
    def check(group: Group) -> Any:
        t = torch()
        with t.cuda.stream(t.cuda.Stream()):
            data = t.zeros(1 << 20, dtype=t.bfloat16, device="cuda")
            both = t.zeros(2, 1 << 20, dtype=t.bfloat16, device="cuda")
            t.cuda._sleep(BUSY)
            data.fill_(group.rank + 1)
            group.all_gather(both, data)
            t.cuda._sleep(BUSY)
            data.mul_(2)
            group.all_reduce(data)
            return [row.float().unique().tolist() for row in (both[0], both[1], data)]

    assert each(pair, check, device="cuda") == [[[1], [2], [6]]] * 2


def test_a_fresh_optimizer_catches_up(pair: Any) -> None:
    def check(group: Group) -> Any:
        t = torch()
        t.manual_seed(group.rank)
        model = t.nn.Linear(4, 4).cuda()
        optimizer = t.optim.Adam(model.parameters())
        if group.rank:
            model(t.ones(2, 4, device="cuda")).sum().backward()
            optimizer.step()
        newest = group.catch_up([model, optimizer], group.rank)
        moment = optimizer.state[model.weight]["exp_avg"]
        return newest, moment.is_cuda, moment.tolist(), model.weight.tolist()

    behind, ahead = each(pair, check, device="cuda")
    assert behind == ahead and ahead[:2] == (1, True)


def test_a_group_without_a_device_refuses_gpu_tensors(pair: Any) -> None:
    results = each(pair, lambda group: group.all_reduce(torch().ones(4, device="cuda")))
    assert_refused(results, "`device`")
