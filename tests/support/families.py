"""Tiny models of today's families, in sizes that two ranks of an engine can share."""

import copy
import runpy

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.sidecar import ROOT

WORDS = 320
IMAGE, VISION_START, VISION_END, VIDEO = range(300, 304)

_TEXT = {
    "vocab_size": WORDS,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": 0,
}
_HEADS = {"head_dim": 32}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 192}
_QWEN_EXPERTS = _ROUTED | {"num_experts": 4, "norm_topk_prob": True}
_SHARED_EXPERTS = _ROUTED | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_MROPE = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
}
_QWEN_VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 4,
}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": VISION_START,
    "vision_end_token_id": VISION_END,
}

# The model's class, and the arguments of its config.
FAMILIES = {
    "llama": ("LlamaForCausalLM", _TEXT | {"tie_word_embeddings": True}),
    "qwen3": ("Qwen3ForCausalLM", _TEXT | _HEADS),
    "qwen3-moe": ("Qwen3MoeForCausalLM", _TEXT | _HEADS | _QWEN_EXPERTS),
    "qwen3-next": (
        "Qwen3NextForCausalLM",
        _TEXT
        | _HEADS
        | _QWEN_EXPERTS
        | {
            "shared_expert_intermediate_size": 64,
            "full_attention_interval": 2,
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 32,
            "linear_value_head_dim": 32,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
        },
    ),
    "mixtral": ("MixtralForCausalLM", _TEXT | _HEADS | _LOCAL_EXPERTS),
    "deepseek-v3": (
        "DeepseekV3ForCausalLM",
        _TEXT
        | _SHARED_EXPERTS
        | {
            "num_key_value_heads": 4,
            "topk_method": "noaux_tc",
            "scoring_func": "sigmoid",
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 2.0,
                "original_max_position_embeddings": 128,
            },
            "moe_layer_freq": 1,
            "q_lora_rank": 64,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 32,
            "qk_rope_head_dim": 64,
            "v_head_dim": 32,
        },
    ),
    "glm-4.5": ("Glm4MoeForCausalLM", _TEXT | _HEADS | _SHARED_EXPERTS),
    "gpt-oss": (
        "GptOssForCausalLM",
        _TEXT
        | _LOCAL_EXPERTS
        | {"head_dim": 64, "sliding_window": 16, "max_position_embeddings": 131072},
    ),
    "gemma-3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _TEXT | _HEADS | {"sliding_window": 16},
            "vision_config": {
                "hidden_size": 64,
                "intermediate_size": 128,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "image_size": 16,
                "patch_size": 4,
                "vision_use_head": False,
            },
            "mm_tokens_per_image": 4,
            "image_token_index": IMAGE,
            "boi_token_index": VISION_START,
            "eoi_token_index": VISION_END,
        },
    ),
    "qwen2.5-vl": (
        "Qwen2_5_VLForConditionalGeneration",
        _QWEN_TOKENS
        | {
            "text_config": _TEXT | _MROPE,
            "vision_config": _QWEN_VISION | {"window_size": 16, "fullatt_block_indexes": [1]},
        },
    ),
    "qwen3-vl-moe": (
        "Qwen3VLMoeForConditionalGeneration",
        _QWEN_TOKENS
        | {
            "text_config": _TEXT | _HEADS | _QWEN_EXPERTS | _MROPE,
            "vision_config": _QWEN_VISION
            | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16},
        },
    ),
}


# Engines take block fp8 only in whole blocks, also on each of two ranks.
_WHOLE_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 128}
FOR_FP8 = {
    "llama": _WHOLE_BLOCKS,
    "qwen3": _WHOLE_BLOCKS,
    "qwen3-moe": _WHOLE_BLOCKS | {"moe_intermediate_size": 256},
}


def class_of(family):
    return getattr(transformers, FAMILIES[family][0])


def build(family, **changes):
    """In fp32, with no weight on the bf16 grid."""
    torch.manual_seed(0)
    kind = class_of(family)
    model = kind(kind.config_class(**copy.deepcopy(FAMILIES[family][1]) | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.01 * torch.randn(parameter.shape)
    return model


def _as_on_the_hub(family, name, tensor):
    """Where a new model is saved otherwise, and then vLLM cannot start from it."""
    if family == "qwen3-vl-moe" and ".experts." in name:
        return name, tensor.mT.contiguous()
    return name.replace("vision_tower.", "vision_tower.vision_model."), tensor


def save(family, folder, dtype=torch.float32, **changes):
    """As a hub has it, with a tokenizer."""
    runpy.run_path(ROOT / "examples/demo/model_source.py")["generate"](folder)
    build(family, **changes).to(dtype).save_pretrained(folder)
    weights = load_file(file := folder / "model.safetensors")
    save_file(dict(_as_on_the_hub(family, *one) for one in weights.items()), file, {"format": "pt"})
    return folder


def inputs(family):
    """With an image, where the model takes one."""
    random = torch.Generator().manual_seed(1)
    tokens = torch.randint(1, 256, (1, 12), generator=random)
    if "vision_config" not in FAMILIES[family][1]:
        return {"input_ids": tokens}
    tokens[0, 1:7] = torch.tensor([VISION_START, *[IMAGE] * 4, VISION_END])
    if family == "gemma-3":
        image = {
            "pixel_values": torch.randn(1, 3, 16, 16, generator=random),
            "token_type_ids": (tokens == IMAGE).long(),
        }
    else:
        image = {
            "pixel_values": torch.randn(16, 96, generator=random),
            "image_grid_thw": torch.tensor([[1, 4, 4]]),
            "mm_token_type_ids": (tokens == IMAGE).int(),
        }
    return {"input_ids": tokens} | image


def train(model, optimizer, family, steps=2):
    batch = inputs(family)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch, labels=batch["input_ids"], use_cache=False).loss.backward()
        optimizer.step()
