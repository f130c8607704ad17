"""PyTorch's host tensors in actors' messages and in covey.rdma, and a process group of actors."""

import os
import pickle
from collections.abc import Iterator
from typing import Any

import covey
import pytest
import torch
from carriers import Carrier, held
from covey import actor
from covey.actor import tensor_usage, this_host
from covey.rdma import RDMAAction, RDMABuffer
from covey.spmd import setup_torch_elastic_env
from torch.testing._internal.two_tensor import TwoTensor

from actors import eventually


class Tagged(torch.Tensor):  # type: ignore[misc]
    pass


@pytest.fixture(scope="module")
def procs() -> Iterator[actor.ProcMesh]:
    mesh = this_host().spawn_procs({"gpus": 2})
    yield mesh
    mesh.stop().get()


@pytest.fixture(scope="module")
def pair(procs: actor.ProcMesh) -> Carrier:
    mesh = procs.spawn("pair", Carrier)
    mesh.echo.call(torch.ones(1)).get()
    return mesh


@pytest.fixture
def one(pair: Carrier) -> Iterator[Carrier]:
    yield pair.slice(gpus=0)
    eventually(lambda: not held() and not any(pair.run.call(held).get().values()))


def facts(tensor: Any) -> tuple[Any, ...]:
    kind = type(tensor), tensor.dtype, tensor.shape, tensor.layout
    return *kind, tensor.requires_grad, tensor.is_leaf or tensor.requires_grad


@pytest.mark.parametrize("rows", [6, 3000])
def test_tensors_of_every_kind_arrive_as_they_would_by_pickle(one: Carrier, rows: int) -> None:
    base = torch.randn(rows, 64)
    noted = base.clone()
    noted.note = {"inner": base[0]}
    wide = torch.complex(base, base + 1)
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool, torch.int64
    sent = [base.to(dtype) for dtype in dtypes]
    sent += [base.T, base[1::2, 3:40:3], base[0].expand(100, 64), base[3, 4], base[:0], base[2:]]
    sent += [base.reshape(-1, 2, 4, 8).contiguous(memory_format=torch.channels_last), noted]
    sent += [wide.conj(), wide.conj().imag, base.clone().requires_grad_(), torch.nn.Parameter(base)]
    sent += [torch.nn.Parameter(base, requires_grad=False), torch.nn.Parameter(base) * 2]
    with torch.inference_mode():
        sent.append(base + 1)
    got, again = one.echo.call_one((sent, sent[0])).get()
    for before, after in zip(sent, got, strict=True):
        assert facts(after) == facts(before) and after.grad_fn is None
        assert torch.equal(after.to(torch.complex128), before.to(torch.complex128))
    assert again is got[0] and torch.equal(got[12].note["inner"], base[0])
    assert [got[i].stride() for i in (5, 7, 11)] == [sent[i].stride() for i in (5, 7, 11)]
    got[0].untyped_storage().resize_(0)  # as FSDP does, which needs an ordinary storage


def test_what_has_no_plain_memory_is_left_to_pickle(one: Carrier) -> None:
    base = torch.randn(600, 256)
    quantized = torch.quantize_per_tensor(base, 0.1, 3, torch.qint8)
    sent = base.to_sparse(), quantized, base.to("meta"), base.as_subclass(Tagged)
    got = one.echo.call_one((*sent, TwoTensor(base, -base))).get()
    assert [*map(facts, got[:4])] == [facts(pickle.loads(pickle.dumps(each))) for each in sent]
    assert torch.equal(got[0].to_dense(), base) and torch.equal(got[3], sent[3])
    assert torch.equal(got[1].dequantize(), quantized.dequantize())
    assert type(got[4]) is TwoTensor and torch.equal(got[4].b, -base)


def test_a_model_goes_in_one_snapshot_and_keeps_its_ties(one: Carrier) -> None:
    model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
    model[3].weight = model[0].weight
    batch = torch.randn(2, 256)
    wanted = model(batch)

    def infer(got: Any, batch: Any) -> Any:
        return got(batch), got[3].weight is got[0].weight, tensor_usage().routes

    call = one.run.call_one(infer, model, batch)
    with torch.no_grad():
        model[0].weight.zero_()
    output, tied, routes = call.get()
    assert torch.allclose(output, wanted, atol=1e-5) and tied
    assert [route.backend for route in routes] == ["shm"]


def test_rdma_follows_or_lets_go_of_a_storage_that_moves(one: Carrier) -> None:
    owned = torch.arange(8.0).bfloat16()
    buffer = RDMABuffer(owned)
    got = torch.zeros(2, 4, dtype=torch.bfloat16)
    action = RDMAAction().read_remote(got, buffer)
    got.share_memory_()
    version = got._version
    action.submit().get()
    assert torch.equal(got.flatten(), owned) and got._version > version
    with pytest.raises(ValueError, match="not contiguous"):
        buffer.read_into(got.T)
    with pytest.raises(ValueError, match="no plain values"):
        RDMABuffer(owned.to_sparse())
    one.run.call_one(lambda: buffer.write_from(torch.ones(2).bfloat16()).get()).get()
    assert owned[:3].tolist() == [1, 1, 2]
    owned.untyped_storage().resize_(0)
    with pytest.raises(covey.Error, match="STALE"):
        action.submit().get()


def test_the_elastic_environment_starts_a_process_group(
    procs: actor.ProcMesh, pair: Carrier
) -> None:
    def all_reduce() -> Any:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo")
        total = torch.tensor(torch.distributed.get_rank() + 1)
        torch.distributed.all_reduce(total)
        torch.distributed.destroy_process_group()
        return total

    setup_torch_elastic_env(procs)
    assert [total.item() for total in pair.run.call(all_reduce).get().values()] == [3, 3]
