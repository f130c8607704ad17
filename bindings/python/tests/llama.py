"""Syncs a Llama with random weights between two processes, and compares their logits."""

import zlib

import covey
from peers import PATIENCE, Peer, kept

EIGHT_BILLION = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def build(sizes, device, dtype, seed):
    import torch
    import transformers

    torch.manual_seed(seed)
    kept.torch, config = torch, transformers.LlamaConfig(**sizes)
    with torch.device(device):
        kept.model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=getattr(torch, dtype)
        )
    kept.model.eval().requires_grad_(False)


def logits():
    """In bf16. The trainer has no room for a second model, so it casts a layer at a time."""
    torch, masters = kept.torch, {}

    def narrow(module, _):
        masters[module] = module.weight.data
        module.weight.data = masters[module].bfloat16()

    def widen(module, *_):
        module.weight.data = masters.pop(module)

    layers = [module for module in kept.model.modules() if hasattr(module, "weight")]
    hooks = [layer.register_forward_pre_hook(narrow) for layer in layers]
    hooks += [layer.register_forward_hook(widen) for layer in layers]
    values = kept.model(torch.arange(32, device=kept.model.device)[None], use_cache=False).logits
    for hook in hooks:
        hook.remove()
    assert values.dtype == torch.bfloat16 and values.isfinite().all()
    return zlib.crc32(values.float().cpu().numpy())


def open_end(address, secret):
    kept.hub = covey.Hub(address or "127.0.0.1:0", listen=not address, secret_file=secret)
    kept.end = (kept.hub.subscriber if address else kept.hub.publisher)(kept.model, delta=True)
    return kept.hub.address


def train_and_publish(version):
    for parameter in kept.model.parameters():
        parameter.view(-1)[version::97] *= 1.25
    kept.end.publish(version, subscribers=1, timeout=PATIENCE)


def update(version):
    assert kept.end.update(version, timeout=PATIENCE) == version
    kept.end.verify()
    return kept.end.report()


def leave():
    kept.hub.close()


def check_logits_after_a_cast_and_a_delta(sizes, device, secret):
    with Peer() as trainer, Peer() as generator:
        for building in [
            trainer.submit(build, sizes, device, "float32", 0),
            generator.submit(build, sizes, device, "bfloat16", 1),
        ]:
            building.result(5 * PATIENCE)
        generator.run(open_end, trainer.run(open_end, None, secret), secret)
        reports = []
        for version in (1, 2, 3):
            before = generator.run(logits)
            updating = generator.submit(update, version)
            trainer.run(train_and_publish, version)
            reports.append(updating.result(PATIENCE))
            print(reports[-1])
            assert before != generator.run(logits) == trainer.run(logits)
        generator.run(leave)
        trainer.run(leave)
    assert [report.delta for report in reports] == [False, True, True]
    # A delta is in host memory, wherever the weights are.
    whole = "cuda" if device == "cuda" else "shm"
    assert [report.backend for report in reports] == [whole, "shm", "shm"]
    assert reports[1].bytes < reports[0].bytes / 20
