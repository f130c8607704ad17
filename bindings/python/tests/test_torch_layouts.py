"""Casts against PyTorch's own, and layouts that are recorded from a model's loader."""

import itertools
import math
import os
import random
import socket
import subprocess
import sys

import covey
import pytest
import torch
from covey import Status
from llama import EIGHT_BILLION, check_logits_after_a_cast_and_a_delta
from peers import PATIENCE, fails, sync

from actors import BUILD, ROOT

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def bits(tensor):
    return tensor.view({2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def hard_values(dtype):
    """Every bf16 and f16 value; in a wider type also each tie between two, and its neighbours."""
    patterns = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16)
    if dtype.itemsize == 2:
        return patterns.view(dtype)
    parts = []
    for narrow in (torch.bfloat16, torch.float16):
        exact = patterns.view(narrow).to(dtype)
        ties = exact[:-1] / 2 + exact[1:] / 2
        parts += [exact, ties, (bits(ties) + 1).view(dtype), (bits(ties) - 1).view(dtype)]
    limits = torch.finfo(dtype)
    edges = [math.inf, math.nan, limits.max, limits.tiny, limits.tiny * limits.eps, 65519.99, 65520]
    noise = torch.randint(256, (1 << 20,), dtype=torch.uint8, generator=torch.manual_seed(0))
    edge = torch.tensor(edges, dtype=dtype)
    return torch.cat([*parts, edge, -edge, noise.view(dtype)])


@pytest.mark.parametrize(("source", "target"), list(itertools.permutations(FLOATS, 2)), ids=str)
def test_a_cast_is_pytorchs(hub, source, target):
    values = hard_values(source)
    got, wanted = torch.zeros_like(values, dtype=target), values.to(target)
    sync(hub.publisher({"w": values}), hub.subscriber({"w": got}), 1)
    # PyTorch's own NaN bits differ between its scalar, vector and GPU code.
    numbers = ~wanted.isnan()
    assert torch.equal(got.isnan(), ~numbers) and not numbers.all()
    assert torch.equal(bits(got)[numbers], bits(wanted)[numbers])


def test_a_small_llama_gives_equal_logits_after_a_cast_and_a_delta(secret):
    small = {
        "vocab_size": 999,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
    }
    check_logits_after_a_cast_and_a_delta(EIGHT_BILLION | small, "cpu", secret)


# ---- Recording a loader ----

HEADS, HEAD, HIDDEN, VOCABULARY, EXPERTS = 4, 3, 12, 21, 4


def checkpoint():
    shapes = {
        "embed": (VOCABULARY, HIDDEN),
        "q": (HEADS * HEAD, HIDDEN),
        "k": (HEAD, HIDDEN),
        "v": (HEAD, HIDDEN),
        "o": (HIDDEN, HEADS * HEAD),
        "gate_up": (20, HIDDEN),
        "norm": (HIDDEN,),
        "scale": (),
        "unused": (2,),
    } | {f"experts.{i}": (5, HIDDEN) for i in range(EXPERTS)}
    return {name: torch.randn(shape) for name, shape in shapes.items()}


class Engine(torch.nn.Module):
    """One of two tensor-parallel ranks: fused qkv with a replicated head, a padded vocabulary."""

    def __init__(self, rank):
        super().__init__()
        self.rank = rank
        shapes = {
            "embed": (16, HIDDEN),
            "qkv": (4 * HEAD, HIDDEN),
            "o": (HIDDEN, 2 * HEAD),
            "gate_up": (10, HIDDEN),
            "experts": (2, HIDDEN, 5),
            "norm": (HIDDEN,),
            "scale": (2,),
        }
        for name, shape in shapes.items():
            values = torch.full(shape, 9, dtype=torch.bfloat16)
            self.register_parameter(name, torch.nn.Parameter(values))

    def load_weights(self, weights):
        rank = self.rank
        for name, weight in weights:
            if name == "embed":
                rows = weight[16 * rank : 16 * (rank + 1)]
                self.embed[: len(rows)].data.copy_(rows)
                self.embed[len(rows) :].data.fill_(0)
            elif name == "q":
                self.qkv.data.narrow(0, 0, 2 * HEAD).copy_(weight.chunk(2)[rank])
            elif name in ("k", "v"):
                self.qkv.data.view(4, HEAD, HIDDEN)[2 + (name == "v")] = weight
            elif name == "o":
                self.o.data.copy_(weight.narrow(1, 2 * HEAD * rank, 2 * HEAD).contiguous())
            elif name == "gate_up":
                self.gate_up.data.view(2, 5, -1).copy_(weight.reshape(2, 2, 5, -1)[:, rank])
            elif name.startswith("experts") and int(name[-1]) // 2 == rank:
                self.experts.data[int(name[-1]) % 2].copy_(weight.t())
            elif name in ("norm", "scale"):
                getattr(self, name).data.copy_(weight.to("cpu", torch.bfloat16))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_recorded_layout_gives_what_the_loader_would(hub, rank, mode):
    trained = checkpoint()
    publisher = hub.publisher(trained)
    with mode():
        model, loaded = Engine(rank), Engine(rank)
        layout = covey.record_layout(model.load_weights, hub.catalog())
        subscriber = hub.subscriber(layout)
        for version in (1, 2):
            for tensor in trained.values():
                tensor.normal_()
            sync(publisher, subscriber, version)
            loaded.load_weights(trained.items())
            assert all(map(torch.equal, model.parameters(), loaded.parameters()))
    subscriber.verify()
    others = [f"experts.{i}" for i in range(EXPERTS) if i // 2 != rank]
    assert sorted(publisher.untaken()) == [*others, "unused"]
    model.norm.data = model.norm.data.clone()
    with fails(Status.STALE, "'norm': its module has other memory"):
        subscriber.update()


def random_view(tensor, seed):
    choose = random.Random(seed)
    view = tensor.view(choose.choice([(4, 6, 5), (120,), (24, 5), (2, 2, 30), (8, 3, 5), (10, 12)]))
    for dimension, length in enumerate(view.shape):
        first = choose.randrange(length) * choose.randrange(2)
        index = slice(
            first, choose.choice([length, first + 1 + length // 2]), choose.choice([1, 1, 2])
        )
        view = view[(slice(None),) * dimension + (index,)]
    return view.permute(choose.sample(range(view.dim()), view.dim())).expand(
        1 + seed % 2, *[-1] * view.dim()
    )


def test_any_view_can_be_recorded(hub):
    values = torch.arange(120.0).view(4, 6, 5)
    targets = [torch.zeros(random_view(values, seed).shape) for seed in range(200)]

    def load(weights):
        for _, weight in weights:
            for seed, target in enumerate(targets):
                target.copy_(random_view(weight, seed))

    publisher = hub.publisher({"w": values})
    sync(publisher, hub.subscriber(covey.record_layout(load, hub.catalog())), 1)
    assert all(torch.equal(each, random_view(values, seed)) for seed, each in enumerate(targets))


def test_load_state_dict_can_be_recorded(hub):
    trainer, generator = torch.nn.Linear(3, 5), torch.nn.Linear(3, 5)
    publisher = hub.publisher(trainer)
    layout = covey.record_layout(
        lambda pairs: generator.load_state_dict(dict(pairs)), hub.catalog()
    )
    sync(publisher, hub.subscriber(layout), 1)
    assert all(map(torch.equal, trainer.parameters(), generator.parameters()))


stash = []

REFUSED = {
    "aten.mul": lambda target, weight: target.copy_(weight * 2),
    "aten.cat": lambda target, weight: target.copy_(torch.cat(weight.chunk(2))),
    "aten.add_": lambda target, weight: target.copy_(weight).add_(1),
    "aten.copy_": lambda target, weight: target.copy_(torch.empty(4, 4).copy_(weight)),
    "aten.zero_": lambda target, weight: target.copy_(weight)[:, 1].zero_(),
    "_local_scalar_dense": lambda target, weight: target.fill_(weight[0, 0].item()),
    "casts it twice": lambda target, weight: target.copy_(weight.half()),
    "as other values": lambda target, weight: target.copy_(weight.view(torch.int32)),
    "keeps the tensor": lambda target, weight: stash.append(weight[0]),
    "have no data": lambda target, weight: weight.numpy(),
}


@pytest.mark.parametrize("words", REFUSED)
def test_a_loader_that_computes_is_refused_by_name(words):
    target = torch.zeros(4, 4)

    def load(weights):
        for _, weight in weights:
            REFUSED[words](target, weight)

    with pytest.raises(covey.Error, match=f"tensor 'up'.*{words}"):
        covey.record_layout(load, {"up": covey.TensorInfo("F32", (4, 4))})


def test_a_loader_may_fill_the_columns_between_its_copies():
    target = torch.ones(4, 6)

    def load(weights):
        for _, weight in weights:
            target[:, :4].copy_(weight)
            target[:, 4:].zero_()

    (shard,) = covey.record_layout(load, {"up": covey.TensorInfo("F32", (4, 4))})["up"]
    assert shard.tensor.stride() == (6, 1) and not target[:, 4:].any()


# ---- The manual's examples ----


def test_the_fused_engine_gets_its_weights():
    command = [sys.executable, ROOT / "examples/python/fused_engine.py"]
    printed = subprocess.check_output(command, text=True, timeout=PATIENCE)
    assert printed == "[1.0, 1.0, 2.0, 3.0] ['lm_head']\n"


def test_the_generator_serves_what_the_fsdp_trainer_learns(secret):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    settings = os.environ | {"COVEY_SECRET_FILE": str(secret), "GLOO_SOCKET_IFNAME": "lo"}
    launcher = [BUILD / "launcher/covey", "exec", "--standalone", "--nproc-per-node", "2"]
    train, generate = (
        [sys.executable, ROOT / f"examples/python/fsdp_{name}.py", address]
        for name in ("trainer", "generator")
    )
    with subprocess.Popen([*launcher, "--no-python", *train], env=settings) as trainer:
        try:
            printed = subprocess.check_output(generate, env=settings, text=True, timeout=PATIENCE)
            assert trainer.wait(PATIENCE) == 0
        finally:
            trainer.terminate()
    assert printed.endswith("version 50 answers 7\n")
