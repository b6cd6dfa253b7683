"""The pure mapping from Megatron's parameters to transformers' tensors. It needs no Megatron."""

import math

import pytest
import torch

from unstick import RefusedError
from unstick.integrations._megatron_names import Layer, Place, Share, blocks_of, runs_of

_HERE, _THERE = "decoder.layers.1.", "model.layers.7."
_SHAPES = {
    "model.embed_tokens.weight": (5, 3),
    f"{_THERE}input_layernorm.weight": (3,),
    f"{_THERE}post_attention_layernorm.weight": (3,),
    f"{_THERE}self_attn.q_proj.weight": (8, 3),
    f"{_THERE}self_attn.k_proj.weight": (4, 3),
    f"{_THERE}self_attn.v_proj.weight": (4, 3),
    f"{_THERE}self_attn.o_proj.weight": (3, 8),
    f"{_THERE}self_attn.q_a_proj.weight": (4, 3),
    f"{_THERE}self_attn.q_a_layernorm.weight": (4,),
    f"{_THERE}self_attn.kv_a_layernorm.weight": (2,),
    f"{_THERE}mlp.gate_proj.weight": (4, 3),
    f"{_THERE}mlp.up_proj.weight": (4, 3),
    f"{_THERE}mlp.experts.gate_up_proj": (6, 8, 3),
    f"{_THERE}mlp.experts.down_proj": (6, 3, 4),
}
# No two elements are equal.
_TENSORS = {
    name: 1000 * at + torch.arange(math.prod(shape)).view(shape)
    for at, (name, shape) in enumerate(_SHAPES.items())
}


def place(tensor=(0, 1), expert_tensor=(0, 1)):
    return Place([Layer(6), Layer(7, [4, 5])], 2, Share(*tensor), Share(*expert_tensor))


def theirs(name):
    return _TENSORS[_THERE + name]


def assert_maps(name, parameter, where):
    """Whole, and in flat shards that end anywhere. -1 is padding."""
    blocks = blocks_of(name, tuple(parameter.shape), where, _SHAPES)
    flat = parameter.flatten()
    for size in (len(flat), 5, 1):
        for start in range(0, len(flat), size):
            shard = flat[start : start + size]
            found = torch.full_like(shard, -1)
            for block, first, part in runs_of(blocks, start, start + len(shard)):
                box = _TENSORS[block.name][
                    tuple(slice(at, at + n) for at, n in zip(*block.box, strict=True))
                ]
                found[part] = box.flatten()[first : first + part.stop - part.start]
            assert found.tolist() == shard.tolist()


@pytest.mark.parametrize("size", [1, 2, 4, 8])
def test_queries_keys_and_values_lie_group_by_group(size):
    q, k, v = (theirs(f"self_attn.{kind}_proj.weight") for kind in "qkv")
    whole = torch.cat([q[:4], k[:2], v[:2], q[4:], k[2:], v[2:]])
    for rank, part in enumerate(whole.chunk(size)):
        assert_maps(f"{_HERE}self_attention.linear_qkv.weight", part, place((rank, size)))


def test_each_rank_has_its_gate_rows_and_then_its_up_rows():
    gate, up = theirs("mlp.gate_proj.weight"), theirs("mlp.up_proj.weight")
    assert_maps(f"{_HERE}mlp.linear_fc1.weight", torch.cat([gate[2:], up[2:]]), place((1, 2)))


def test_a_row_parallel_layer_has_columns():
    part = theirs("self_attn.o_proj.weight")[:, 4:6]
    assert_maps(f"{_HERE}self_attention.linear_proj.weight", part, place((2, 4)))


def test_the_padding_of_the_vocabulary_lies_nowhere():
    padded = torch.cat([_TENSORS["model.embed_tokens.weight"], torch.full((3, 3), -1)])
    for rank, part in enumerate(padded.chunk(4)):
        assert_maps("embedding.word_embeddings.weight", part, place((rank, 4)))


@pytest.mark.parametrize("form", ["local_experts.1.linear_fc{}.weight", "linear_fc{}.weight1"])
def test_experts_have_their_own_numbers_and_tensor_group(form):
    gate_up, down = theirs("mlp.experts.gate_up_proj")[5], theirs("mlp.experts.down_proj")[5]
    where = place(tensor=(0, 4), expert_tensor=(1, 2))
    assert_maps(f"{_HERE}mlp.experts.{form.format(1)}", gate_up[[2, 3, 6, 7]], where)
    assert_maps(f"{_HERE}mlp.experts.{form.format(2)}", down[:, 2:], where)


@pytest.mark.parametrize(
    ("ours", "name"),
    [
        ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
        ("mlp.linear_fc1.layer_norm_weight", "post_attention_layernorm.weight"),
        ("self_attention.linear_q_up_proj.layer_norm_weight", "self_attn.q_a_layernorm.weight"),
        ("self_attention.linear_kv_up_proj.layer_norm_weight", "self_attn.kv_a_layernorm.weight"),
        ("self_attention.linear_q_down_proj.weight", "self_attn.q_a_proj.weight"),
    ],
)
def test_what_transformer_engine_keeps_whole_on_each_rank(ours, name):
    assert_maps(_HERE + ours, theirs(name), place((1, 2)))


@pytest.mark.parametrize(
    "name",
    [
        "mtp.layers.0.eh_proj.weight",
        "embedding.position_embeddings.weight",
        "output_layer.weight",
        f"{_HERE}mlp.experts.weight1",
        f"{_HERE}mlp.experts.linear_fc1.bias0",
        f"{_HERE}self_attention.linear_qkv.bias",
        f"{_HERE}self_attention.linear_qkv.adapter.linear_in.weight",
        "decoder.layers.0.input_layernorm.weight",
    ],
)
def test_a_parameter_with_no_place_is_refused_by_name(name):
    with pytest.raises(RefusedError, match=f"Megatron's {name} has no known place"):
        blocks_of(name, (3,), place(), _SHAPES)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("embedding.word_embeddings.weight", (2, 3)),
        (f"{_HERE}self_attention.linear_qkv.weight", (16, 3)),
        (f"{_HERE}self_attention.linear_proj.weight", (3, 8)),
        (f"{_HERE}mlp.linear_fc1.weight", (4, 2)),
        (f"{_HERE}input_layernorm.weight", (6,)),
    ],
)
def test_another_shape_is_refused(name, shape):
    with pytest.raises(RefusedError, match=f"Megatron's {name} is .* does not make"):
        blocks_of(name, shape, place((0, 2)), _SHAPES)
