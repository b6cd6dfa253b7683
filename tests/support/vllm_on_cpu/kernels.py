"""PyTorch in the place of vLLM's compiled CPU kernels, without speculative decoding.

Each takes the arguments of its namesake in vllm._cpu_ops. `slots` are the requests' rows in the
runner's tables, and `starts` their offsets in the batch.
"""

import torch
from vllm import _cpu_ops


def _kernel(function):
    assert hasattr(_cpu_ops, function.__name__)
    setattr(_cpu_ops, function.__name__, function)


def _requests(slots, starts):
    starts = [0] * (len(slots) + 1) if starts is None else starts.tolist()
    return [(slot, starts[i], starts[i + 1]) for i, slot in enumerate(slots.tolist())]


@_kernel
def prepare_prefill_inputs_cpu(inputs, following, slots, starts, tokens, prompt_lengths, computed):
    for slot, start, end in _requests(slots, starts):
        first, length = int(computed[slot]), int(prompt_lengths[slot])
        if first < length:
            last = first + end - start
            inputs[start:end] = tokens[slot, first:last]
            following[0, slot] = tokens[slot, last] if last < length else 0


@_kernel
def prepare_pos_seq_lens_cpu(slots, starts, computed, positions, lengths):
    lengths.zero_()
    for i, (slot, start, end) in enumerate(_requests(slots, starts)):
        lengths[i] = computed[slot] + end - start
        positions[start:end] = torch.arange(computed[slot], lengths[i])


@_kernel
def combine_sampled_and_draft_tokens_cpu(inputs, slots, last, starts, lengths, prompt_lengths, *_):
    for i, (slot, _, end) in enumerate(_requests(slots, starts)):
        if lengths[i] > prompt_lengths[slot]:
            inputs[end - 1] = last[slot, 0]
    return starts[1 : len(slots) + 1].long() - 1


@_kernel
def post_update_cpu(
    slots, computed, last, counts, sampled, taken, rejected, starts, tokens, totals
):
    for i, (slot, start, end) in enumerate(_requests(slots, starts)):
        if slot < 0:
            continue
        for token in sampled[i, : taken[i]].tolist():
            last[slot] = tokens[slot, totals[slot]] = token
            totals[slot] += 1
            if counts is not None:
                counts[slot, token] += 1
        computed[slot] += end - start - rejected[i]


@_kernel
def get_prompt_logprobs_token_ids_cpu(count, starts, slots, computed, tokens):
    targets = torch.zeros(count, dtype=torch.int64)
    for slot, start, end in _requests(slots, starts):
        first = int(computed[slot]) + 1
        targets[start:end] = tokens[slot, first : first + end - start]
    return targets


@_kernel
def gather_block_table_cpu(table, out, slots, counts, rows):
    for i, slot in enumerate(slots.tolist()):
        out[i, : counts[slot]] = table[slot, : counts[slot]]


@_kernel
def compute_slot_mapping_cpu(table, out, slots, starts, positions, block_size, enabled, pad):
    out.fill_(pad)
    for slot, start, end in _requests(slots, starts) if enabled else ():
        at = positions[start:end]
        out[start:end] = table[slot, at // block_size] * block_size + at % block_size


@_kernel
def gumbel_sample_cpu(logits, slots, temperatures, seeds, positions, apply_temperature, *_):
    chosen = logits.argmax(-1)
    for i, slot in enumerate(slots.tolist()):
        if temperature := float(temperatures[slot]):
            seed = hash((int(seeds[slot]), int(positions[i])))
            scaled = logits[i].float() / (temperature if apply_temperature else 1)
            random = torch.Generator().manual_seed(seed)
            chosen[i] = torch.multinomial(scaled.softmax(-1), 1, generator=random)
    return chosen


@_kernel
def cpu_attn_get_scheduler_metadata(**_):
    return None


@_kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, places, *_, **__):
    (real,) = (places >= 0).nonzero(as_tuple=True)
    size = key_cache.shape[2]
    for cache, new in (key_cache, key), (value_cache, value):
        cache[places[real] // size, :, places[real] % size] = new[real]


@_kernel
def cpu_attention_with_kv_cache(
    *, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **rest
):
    assert rest["causal"]
    assert rest["sliding_window"] == -1
    starts = query_start_loc.tolist()
    for i, length in enumerate(seq_lens.tolist()):
        start, end = starts[i : i + 2]
        blocks = block_table[i, : -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].double()
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1).double()
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(0, 1)


def linear(x, weight, bias=None):
    """Wide sums keep a request's results from depending on what it is batched with."""
    wide = torch.float64 if weight.numel() < 100_000 else torch.float32
    bias = None if bias is None else bias.to(wide)
    return torch.nn.functional.linear(x.to(wide), weight.to(wide), bias).to(x.dtype)


def einsum(equation, x, weights):
    """The same for an adapter's products."""
    return torch.einsum(equation, x.double(), weights.double()).to(x.dtype)


@_kernel
def cpu_prepack_moe_weight(weight, isa):
    """Reverses the rows, where the real one cuts tiles."""
    return weight.flip(1)


@_kernel
def cpu_fused_moe(out, x, w13, w2, w13_bias, w2_bias, weights, experts, activation, *_):
    assert (w13_bias, w2_bias, activation) == (None, None, "silu")
    for token, row in enumerate(x):
        total = torch.zeros(row.shape)
        for weight, expert in zip(weights[token], experts[token], strict=True):
            gate, up = linear(row, w13[expert].flip(0)).chunk(2)
            total += weight * linear(torch.nn.functional.silu(gate) * up, w2[expert].flip(0))
        out[token] = total
