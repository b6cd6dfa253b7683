"""Where the elements of a Megatron GPT's parameters lie in a transformers model. It does no I/O.

Each parameter, read in row-major order, is a sequence of blocks, and each block fills one box of
a tensor of the live transformers model.
"""

import enum
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unstick.errors import RefusedError
from unstick.layout import Box

Shape = tuple[int, ...]

# Other families use some of the same names for other things, such as norms in other places.
FAMILIES = (
    "deepseek_v3",
    "glm4_moe",
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
)


class Share(NamedTuple):
    """A rank's place in a tensor-parallel group."""

    rank: int
    size: int


class Layer(NamedTuple):
    number: int
    """In the whole model, from 0."""
    experts: Sequence[int] = ()
    """The numbers of this rank's experts."""


@dataclass(frozen=True)
class Place:
    """Which part of the model a chunk on one rank is."""

    layers: Sequence[Layer]
    query_groups: int
    tensor: Share
    expert_tensor: Share


class Block(NamedTuple):
    name: str
    box: Box
    first: int
    """The index in the flattened parameter at which it begins."""


class Run(NamedTuple):
    """What a flat shard of a parameter has of a block."""

    block: Block
    start: int
    """Within the block."""
    of_shard: slice


class _Split(enum.Enum):
    """How a tensor-parallel group shares a parameter."""

    NOT = enum.auto()
    ROWS = enum.auto()
    """Each rank has its rows of the first tensor, and then those of the next."""
    ROWS_OR_NOT = enum.auto()
    """Transformer Engine replicates what Megatron's own layers split."""
    COLUMNS = enum.auto()
    QUERY_GROUPS = enum.auto()
    """By rows, of a tensor that has each group's queries, key and value together."""
    VOCABULARY = enum.auto()
    """By rows, of a tensor with padding at its end."""


_OUTSIDE_LAYERS = {
    "embedding.word_embeddings.weight": (_Split.VOCABULARY, "model.embed_tokens.weight"),
    "decoder.final_layernorm.weight": (_Split.NOT, "model.norm.weight"),
    "output_layer.weight": (_Split.VOCABULARY, "lm_head.weight"),
}

# For each module or tensor, the names that it has in transformers. `|` parts those of different
# families. Transformer Engine keeps a norm's weight in the linear layer that follows it.
_IN_LAYERS = {
    "input_layernorm": (_Split.NOT, "input_layernorm"),
    "pre_mlp_layernorm": (_Split.NOT, "post_attention_layernorm"),
    "self_attention.linear_qkv.layer_norm_weight": (_Split.NOT, "input_layernorm.weight"),
    "self_attention.linear_qkv": (
        _Split.QUERY_GROUPS,
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    ),
    "self_attention.linear_proj.weight": (_Split.COLUMNS, "self_attn.o_proj.weight"),
    "self_attention.q_layernorm": (_Split.NOT, "self_attn.q_norm | self_attn.q_a_layernorm"),
    "self_attention.k_layernorm": (_Split.NOT, "self_attn.k_norm"),
    "self_attention.kv_layernorm": (_Split.NOT, "self_attn.kv_a_layernorm"),
    "self_attention.linear_q_proj": (_Split.ROWS, "self_attn.q_proj"),
    "self_attention.linear_q_down_proj": (_Split.ROWS_OR_NOT, "self_attn.q_a_proj"),
    "self_attention.linear_q_up_proj": (_Split.ROWS, "self_attn.q_b_proj"),
    "self_attention.linear_q_up_proj.layer_norm_weight": (
        _Split.NOT,
        "self_attn.q_a_layernorm.weight",
    ),
    "self_attention.linear_kv_down_proj": (_Split.ROWS_OR_NOT, "self_attn.kv_a_proj_with_mqa"),
    "self_attention.linear_kv_up_proj": (_Split.ROWS, "self_attn.kv_b_proj"),
    "self_attention.linear_kv_up_proj.layer_norm_weight": (
        _Split.NOT,
        "self_attn.kv_a_layernorm.weight",
    ),
    "mlp.linear_fc1.layer_norm_weight": (_Split.NOT, "post_attention_layernorm.weight"),
    "mlp.linear_fc1": (_Split.ROWS, "mlp.gate_proj mlp.up_proj"),
    "mlp.linear_fc2.weight": (_Split.COLUMNS, "mlp.down_proj.weight"),
    "mlp.router": (_Split.NOT, "mlp.gate"),
    "mlp.router.expert_bias": (_Split.NOT, "mlp.gate.e_score_correction_bias"),
    "mlp.shared_experts.gate_weight": (_Split.NOT, "mlp.shared_expert_gate.weight"),
    "mlp.shared_experts.linear_fc1": (
        _Split.ROWS,
        "mlp.shared_experts.gate_proj mlp.shared_experts.up_proj"
        " | mlp.shared_expert.gate_proj mlp.shared_expert.up_proj",
    ),
    "mlp.shared_experts.linear_fc2.weight": (
        _Split.COLUMNS,
        "mlp.shared_experts.down_proj.weight | mlp.shared_expert.down_proj.weight",
    ),
}

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.(.+)")
# As Megatron's own layers name an expert, and as Transformer Engine's do.
_EXPERTS = (
    re.compile(r"mlp\.experts\.local_experts\.(?P<local>\d+)\.linear_fc(?P<fc>[12])\.weight"),
    re.compile(r"mlp\.experts\.linear_fc(?P<fc>[12])\.weight(?P<local>\d+)"),
)


class _Rows(NamedTuple):
    """Consecutive rows of a transformers tensor, or of one expert's matrix in it."""

    name: str
    start: int
    rows: int
    expert: tuple[int, ...] = ()


class _Rule(NamedTuple):
    split: _Split
    share: Share
    targets: list[_Rows]


def blocks_of(name: str, shape: Shape, place: Place, shapes: Mapping[str, Shape]) -> list[Block]:
    """For a parameter or buffer of one chunk. `shapes` are the transformers model's.

    The padding of a vocabulary is in no block.
    """
    if (rule := _rule_for(name, place, shapes)) is None:
        raise RefusedError(f"Megatron's {name} has no known place in the transformers model")
    split, share, targets = rule
    row = shapes[targets[0].name][len(targets[0].expert) + 1 :]
    total = sum(target.rows for target in targets)
    if split is _Split.NOT or (split is _Split.ROWS_OR_NOT and shape == (total, *row)):
        share = Share(0, 1)

    if split is _Split.COLUMNS:
        fits = shape[:1] == (total,) and tuple(n * share.size for n in shape[1:]) == row
    elif split is _Split.VOCABULARY:
        fits = shape[1:] == row and shape[0] * share.size >= total
    else:
        fits = shape[1:] == row and shape[0] * share.size == total
    if not fits:
        wanted = " and ".join(dict.fromkeys(f"{t.name} {list(shapes[t.name])}" for t in targets))
        raise RefusedError(
            f"Megatron's {name} is {list(shape)} on each of {share.size} tensor-parallel ranks, "
            f"which does not make the transformers model's {wanted}"
        )

    corner = (0,) * len(row)
    if split is _Split.COLUMNS:
        corner = (share.rank * shape[1],)
    elif split in (_Split.QUERY_GROUPS, _Split.VOCABULARY):
        groups = place.query_groups if split is _Split.QUERY_GROUPS else 1
        whole = (_part(t, Share(group, groups)) for group in range(groups) for t in targets)
        targets = list(_window(whole, share.rank * shape[0], shape[0]))
    else:
        targets = [_part(target, share) for target in targets]

    blocks, first = [], 0
    for target, start, rows, expert in targets:
        extent = (*(1 for _ in expert), rows, *shape[1:])
        blocks.append(Block(target, Box((*expert, start, *corner), extent), first))
        first += math.prod(extent)
    return blocks


def runs_of(blocks: Iterable[Block], start: int, end: int) -> Iterator[Run]:
    """For the shard that has the elements of the parameter from `start` up to `end`."""
    for block in blocks:
        low = max(start, block.first)
        high = min(end, block.first + math.prod(block.box.extent))
        if low < high:
            yield Run(block, low - block.first, slice(low - start, high - start))


def _rule_for(name: str, place: Place, shapes: Mapping[str, Shape]) -> _Rule | None:
    if match := _LAYER.fullmatch(name):
        layer, name = place.layers[int(match[1])], match[2]
        prefix, table = f"model.layers.{layer.number}.", _IN_LAYERS
        if expert := next(filter(None, (pattern.fullmatch(name) for pattern in _EXPERTS)), None):
            number = layer.experts[int(expert["local"])]
            return _rule_for_expert(prefix, expert["fc"], number, place.expert_tensor, shapes)
    else:
        prefix, table = "", _OUTSIDE_LAYERS
    key, dot, leaf = (name, "", "") if name in table else name.rpartition(".")
    split, choices = table.get(key, (_Split.NOT, ""))
    for choice in choices.split("|"):
        names = [prefix + one + dot + leaf for one in choice.split()]
        if names and all(one in shapes for one in names):
            return _Rule(split, place.tensor, [_Rows(one, 0, shapes[one][0]) for one in names])
    return None


def _rule_for_expert(
    prefix: str, fc: str, number: int, share: Share, shapes: Mapping[str, Shape]
) -> _Rule | None:
    """A live transformers model keeps all of a layer's experts in two tensors."""
    name = f"{prefix}mlp.experts.{'gate_up_proj' if fc == '1' else 'down_proj'}"
    if name not in shapes or number >= shapes[name][0]:
        return None
    whole = _Rows(name, 0, shapes[name][1], (number,))
    if fc == "1":
        return _Rule(_Split.ROWS, share, [_part(whole, Share(half, 2)) for half in range(2)])
    return _Rule(_Split.COLUMNS, share, [whole])


def _part(whole: _Rows, share: Share) -> _Rows:
    rows, left = divmod(whole.rows, share.size)
    if left:
        raise RefusedError(
            f"{whole.rows} rows of {whole.name} do not make {share.size} equal parts"
        )
    return whole._replace(start=whole.start + share.rank * rows, rows=rows)


def _window(stacked: Iterable[_Rows], start: int, rows: int) -> Iterator[_Rows]:
    """Those rows of what `stacked` makes, one after another."""
    for one in stacked:
        low, high = max(start, 0), min(start + rows, one.rows)
        if low < high:
            yield one._replace(start=one.start + low, rows=high - low)
        start -= one.rows
