"""The models of these tests: tiny ones with awkward sizes, and one real one."""

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# vLLM pads this vocabulary, and must replicate the one KV head. FSDP2 cuts it unevenly.
_SIZES = {
    "vocab_size": 1001,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**_SIZES, attention_bias=True),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **_SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64
    ),
}


def tiny(kind, version):
    """In fp32. Every value depends on the version, those of norms and biases too."""
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind](), dtype=torch.float32)
    values = torch.Generator().manual_seed(version)
    for parameter in model.parameters():
        parameter.detach().normal_(std=0.2, generator=values)
    return model


def sharded(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


@torch.no_grad()
def set_version(model, kind, version):
    for ours, whole in zip(model.parameters(), tiny(kind, version).parameters(), strict=True):
        ours.to_local().copy_(whole.chunk(dist.get_world_size())[dist.get_rank()])


def forbid_gathers():
    def refuse(*arguments, **options):
        raise AssertionError("a tensor was gathered")

    dist.tensor.DTensor.full_tensor = dist.tensor.DTensor.redistribute = refuse
