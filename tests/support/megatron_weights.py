"""A Megatron GPT's weights as a Hugging Face checkpoint, by gathering them as a converter does.

It shares nothing with the integration. Functions that take a trainer are collective.
"""

import re
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist

from support import training
from support.megatron_gpt import keyed
from support.sidecar import succeeds

_RENAMED = {
    "embedding.word_embeddings": "model.embed_tokens",
    "output_layer": "lm_head",
    "decoder.final_layernorm": "model.norm",
    "decoder": "model",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "self_attention": "self_attn",
    "linear_proj": "o_proj",
    "q_layernorm": "q_norm",
    "k_layernorm": "k_norm",
    "kv_layernorm": "kv_a_layernorm",
    "linear_q_down_proj": "q_a_proj",
    "linear_q_up_proj": "q_b_proj",
    "linear_kv_down_proj": "kv_a_proj_with_mqa",
    "linear_kv_up_proj": "kv_b_proj",
    "linear_fc2": "down_proj",
    "router": "gate",
    "expert_bias": "e_score_correction_bias",
    "shared_experts.gate_weight": "shared_expert_gate.weight",
}
_RENAMED_IN = {
    "deepseek_v3": {"q_norm": "q_a_layernorm"},
    "mixtral": {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
    "qwen2_moe": {"shared_experts": "shared_expert"},
}


def _from_all_ranks(mine):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, mine)
    return [one for of_rank in found for one in of_rank]


def _tensors_of(model):
    biases = [one for one in model.named_buffers() if one[0].endswith("expert_bias")]
    return keyed(model, [*model.named_parameters(), *biases])


def _converted(name, dim, parts, trainer):
    config, words = trainer.config, trainer.pretrained.vocab_size
    name = name.replace("self_attention.linear_qkv.layer_norm_", "input_layernorm.")
    name = name.replace("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm.")
    if "linear_fc1" in name:
        halves = zip(*(part.chunk(2) for part in parts), strict=True)
        for kind, half in zip(("gate_proj", "up_proj"), halves, strict=True):
            yield name.replace("linear_fc1", kind), torch.cat(half)
        return
    whole = torch.cat(parts, dim or 0)
    if "linear_qkv" in name:
        heads = whole.unflatten(0, (config.num_query_groups, -1, config.kv_channels))
        for kind, mine in zip("qkv", (heads[:, :-2], heads[:, -2:-1], heads[:, -1:]), strict=True):
            yield name.replace("linear_qkv", f"{kind}_proj"), mine.flatten(0, 2)
    else:
        yield name, whole[:words] if re.match("embedding|output_layer", name) else whole


def _as_checkpoint(trainer, local):
    """From the tensor-parallel parts, each under its key."""
    parts, checkpoint = {}, {}
    for name, dim, rank in sorted(local):
        parts.setdefault((name, dim), []).append(local[name, dim, rank])
    for (source, dim), some in parts.items():
        for name, tensor in _converted(source, dim, some, trainer):
            for old, new in [*_RENAMED.items(), *_RENAMED_IN.get(trainer.family, {}).items()]:
                name = re.sub(rf"\b{old}\b", new, name)
            checkpoint[name] = tensor.clone()
    return checkpoint


def masters_of(trainer):
    mine = []
    for key, tensor in (one for model in trainer.models for one in _tensors_of(model)):
        if not tensor.requires_grad:
            mine.append((key, tensor.shape, 0, tensor.data.flatten().clone()))
        for part in trainer.parts:
            if tensor in part.model_param_gbuf_map:
                start = part._get_model_param_range_map(tensor)["param"].start
                mine.append((key, tensor.shape, start, tensor.main_param.data))
    local = {}
    for key, shape, start, shard in _from_all_ranks(mine):
        whole = local.setdefault(key, shard.new_full(shape, torch.nan))
        whole.view(-1)[start : start + len(shard)] = shard
    return _as_checkpoint(trainer, local)


class Witness:
    """Notes each module's weights whenever it has computed."""

    def __init__(self, trainer):
        self._trainer, self._seen = trainer, []
        for model in trainer.models:
            self._watch(model)

    def _watch(self, model):
        keys = {tensor: key for key, tensor in _tensors_of(model)}

        def note(module, *_):
            own = (*module.parameters(recurse=False), *module.buffers(recurse=False))
            self._seen += [(keys[one], one.detach().clone()) for one in own if one in keys]

        for module in model.modules():
            module.register_forward_hook(note)

    def forget(self):
        self._seen = []

    def saw(self):
        """What all ranks have computed with since the last call."""
        local = {}
        for key, tensor in _from_all_ranks(self._seen):
            assert training.same(local.setdefault(key, tensor), tensor), f"{key} has two values"
        self.forget()
        return _as_checkpoint(self._trainer, local)


def weights_in(folder):
    return safetensors.torch.load((Path(folder) / "model.safetensors").read_bytes())


def pulled(bridge):
    with tempfile.TemporaryDirectory() as folder:
        succeeds("pull", f"{folder}/out", "--address", bridge.address, "--run", bridge.run)
        return weights_in(f"{folder}/out")


def assert_serves_its_masters(trainer, bridge):
    """Returns what is served."""
    masters, served = masters_of(trainer), pulled(bridge)
    if dist.get_rank() == 0:
        with tempfile.TemporaryDirectory() as folder:
            trainer.pretrained.save_pretrained(saved := Path(folder, "masters"))
            safetensors.torch.save_file(masters, saved / "model.safetensors")
            bridge.record_rounding(saved)
            succeeds("round", saved, f"{folder}/out")
            training.assert_same(served, weights_in(f"{folder}/out"))
    return served
