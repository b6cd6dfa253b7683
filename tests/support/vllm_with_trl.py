"""What TRL's trainers lack on a CPU to work with a vLLM server."""

import itertools

import torch


def reward(completion_ids, **_):
    """Here, since TRL pickles it for the process that makes the rollouts."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


class FlashAttention:
    """PyTorch in the place of the kernel that AsyncGRPOTrainer downloads."""

    @staticmethod
    def flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, softmax_scale, **rest):
        assert (rest["causal"], rest["window_size"]) == (True, (-1, -1))
        outputs = []
        ends = (itertools.pairwise(one.tolist()) for one in (cu_seqlens_q, cu_seqlens_k))
        for (start, end), (first, last) in zip(*ends, strict=True):
            queries, keys = end - start, last - first
            visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            heads_first = (x.transpose(0, 1) for x in (q[start:end], k[first:last], v[first:last]))
            output = torch.nn.functional.scaled_dot_product_attention(
                *heads_first, visible, scale=softmax_scale, enable_gqa=True
            )
            outputs.append(output.transpose(0, 1))
        return torch.cat(outputs)
