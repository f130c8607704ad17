"""Enough of vllm._cpu_ops for full attention and experts, with no speculation or quantisation.

A batch's requests keep their state in *rows* of long-lived tensors. `rows` says which, and `bounds`
where each request's tokens begin and end in the batch.
"""

import itertools

import torch

__all__ = [
    "combine_sampled_and_draft_tokens_cpu",
    "compute_slot_mapping_cpu",
    "cpu_attention_with_kv_cache",
    "cpu_attn_get_scheduler_metadata",
    "cpu_attn_reshape_and_cache",
    "cpu_fused_moe",
    "cpu_prepack_moe_weight",
    "gather_block_table_cpu",
    "gumbel_sample_cpu",
    "post_update_cpu",
    "prepare_pos_seq_lens_cpu",
    "prepare_prefill_inputs_cpu",
]


def tokens_of(rows, bounds):
    """For each token of the batch: its request's row, and its place among that request's."""
    bounds = bounds[: len(rows) + 1].long()
    request = torch.repeat_interleave(bounds.diff())
    return rows.long()[request], torch.arange(len(request)) - bounds[request]


def gather_block_table_cpu(table, gathered, rows, block_counts, padded):
    gathered[: len(rows)] = table[rows.long()]


def compute_slot_mapping_cpu(table, slots, rows, bounds, positions, block_size, enabled, padding):
    slots[:] = padding
    if enabled:
        row, _ = tokens_of(rows, bounds)
        place = positions[: len(row)]
        slots[: len(row)] = table[row, place // block_size] * block_size + place % block_size


def prepare_prefill_inputs_cpu(inputs, following, rows, bounds, history, prompt_lengths, computed):
    row, offset = tokens_of(rows, bounds)
    in_prompt = computed[row] < prompt_lengths[row]
    inputs[: len(row)][in_prompt] = history[row, computed[row] + offset][in_prompt].to(inputs.dtype)


def prepare_pos_seq_lens_cpu(rows, bounds, computed, positions, lengths):
    row, offset = tokens_of(rows, bounds)
    positions[: len(row)] = computed[row] + offset
    lengths[:] = 0
    lengths[: len(rows)] = computed[rows.long()] + bounds[: len(rows) + 1].diff()


def combine_sampled_and_draft_tokens_cpu(inputs, rows, sampled, bounds, lengths, prompts, *drafts):
    rows, last = rows.long(), bounds[1 : len(rows) + 1].long() - 1
    decoding = lengths[: len(rows)] > prompts[rows]
    inputs[last[decoding]] = sampled[rows[decoding]].flatten().to(inputs.dtype)
    return last


def post_update_cpu(rows, computed, last, counts, sampled, taken, rejected, bounds, history, ends):
    for request, row in enumerate(rows.tolist()):
        if row >= 0 and taken[request]:
            token = int(sampled[request, 0])
            last[row] = history[row, ends[row]] = token
            ends[row] += 1
            if counts is not None:
                counts[row, token] += 1
        if row >= 0 and bounds is not None:
            computed[row] += bounds[request + 1] - bounds[request] - rejected[request]


def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, scale, *unused):
    temperature = temperatures[rows.long(), None]
    noise = -torch.empty(logits.shape).exponential_().log()
    return (logits + noise * (temperature if scale else temperature > 0)).argmax(-1)


def cpu_attn_get_scheduler_metadata(**unused):
    return None


def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *unused, **more):
    """A cache is indexed by block, head, place in the block and channel."""
    real, block_size = slots >= 0, key_cache.shape[2]
    for cache, new in (key_cache, keys), (value_cache, values):
        cache[slots[real] // block_size, :, slots[real] % block_size] = new[: len(slots)][real]


def cpu_attention_with_kv_cache(*, query, output, key_cache, value_cache, block_table, **given):
    block_size = key_cache.shape[2]
    for request, (first, end) in enumerate(itertools.pairwise(given["query_start_loc"].tolist())):
        places = torch.arange(int(given["seq_lens"][request]))
        cached = block_table[request, places // block_size].long(), slice(None), places % block_size
        visible = places <= places[len(places) - (end - first) :, None]
        operands = query[first:end], key_cache[cached], value_cache[cached]
        attended = torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(0, 1) for each in operands),
            attn_mask=visible,
            scale=given["scale"],
            enable_gqa=True,
        )
        output[first:end] = attended.transpose(0, 1)


def cpu_prepack_moe_weight(weight, isa):
    return weight


def repack_experts(backend, w13_weight, w2_weight, **unused):
    """Reorders bytes where a GPU's kernels do, so a write that bypassed the reload would show."""
    return w13_weight.flip(-1), w2_weight.flip(-1)


def cpu_fused_moe(output, hidden, gate_up, down, bias13, bias2, weights, experts, *unused, **more):
    experts = experts.long()
    gate, up = torch.einsum("th,tkih->tki", hidden, gate_up[experts].flip(-1)).chunk(2, -1)
    each = torch.einsum("tki,tkhi->tkh", gate * gate.sigmoid() * up, down[experts].flip(-1))
    output[:] = (each * weights[..., None]).sum(1)
