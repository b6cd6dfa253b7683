"""One rank's part of a tiny Megatron GPT, with its optimizer, as a training script makes them."""

import support.megatron_on_cpu  # noqa: F401, I001

import re
import zlib

import torch
import torch.distributed as dist
import transformers
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import MLATransformerConfig, TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.utils import unwrap_model

WORDS, PADDED_WORDS, LENGTH = 90, 128, 8

_THEIRS = {
    "vocab_size": WORDS,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4},
    "bos_token_id": 0,
    "eos_token_id": 0,
}
_OURS = {
    "num_layers": 4,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 8,
    "num_query_groups": 4,
    "kv_channels": 8,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
    "use_cpu_initialization": True,
}
_THEIR_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24, "norm_topk_prob": True}
_OUR_EXPERTS = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_ffn_hidden_size": 24,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
}
_THEIR_BIASED = _THEIR_EXPERTS | {
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.0,
}
_OUR_BIASED = _OUR_EXPERTS | {
    "moe_layer_freq": [0, 1, 1, 1],
    "moe_shared_expert_intermediate_size": 24,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_router_bias_update_rate": 0.0123,
}
_LATENT = {"q_lora_rank": 16, "kv_lora_rank": 24, "v_head_dim": 16}

# The settings of transformers, and Megatron's for the same model.
FAMILIES = {
    "llama": ({"tie_word_embeddings": True}, {}),
    "mistral": ({"num_key_value_heads": 1}, {"num_query_groups": 1}),
    "qwen2": ({}, {"add_qkv_bias": True}),
    "qwen3": ({}, {"qk_layernorm": True}),
    "mixtral": ({"num_local_experts": 4, "intermediate_size": 24}, _OUR_EXPERTS),
    "qwen2_moe": (
        _THEIR_EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16},
        _OUR_EXPERTS
        | {
            "add_qkv_bias": True,
            "moe_shared_expert_intermediate_size": 16,
            "moe_shared_expert_gate": True,
        },
    ),
    "qwen3_moe": (_THEIR_EXPERTS | {"num_experts": 4}, _OUR_EXPERTS | {"qk_layernorm": True}),
    "glm4_moe": (_THEIR_BIASED | {"partial_rotary_factor": 1.0}, _OUR_BIASED),
    "deepseek_v3": (
        _THEIR_BIASED
        | _LATENT
        | {"num_key_value_heads": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8},
        _OUR_BIASED
        | _LATENT
        | {
            "multi_latent_attention": True,
            "num_query_groups": 8,
            "kv_channels": 16,
            "qk_head_dim": 8,
            "qk_pos_emb_head_dim": 8,
            "qk_layernorm": True,
            "rope_type": "rope",
            "rotary_scaling_factor": 1,
        },
    ),
}


def config_of(family, **changes):
    return transformers.AutoConfig.for_model(family, **_THEIRS | FAMILIES[family][0] | changes)


def tokens_for(*key):
    random = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
    return torch.randint(WORDS, (2, LENGTH), generator=random)


class Trainer:
    def __init__(
        self,
        family,
        *,
        tp=1,
        pp=1,
        vpp=None,
        ep=1,
        etp=1,
        dtype=torch.bfloat16,
        seed=0,
        frozen=None,
        ddp=(),
        optimizer=(),
    ):
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            tp, pp, vpp, expert_model_parallel_size=ep, expert_tensor_parallel_size=etp
        )
        self.family, self.pretrained = family, config_of(family)
        precision = {"bf16" if dtype == torch.bfloat16 else "fp16": True, "params_dtype": dtype}
        kind = MLATransformerConfig if family == "deepseek_v3" else TransformerConfig
        self.config = config = kind(
            **_OURS | FAMILIES[family][1] | precision,
            pipeline_dtype=dtype,
            sequence_parallel=tp > 1 and "num_moe_experts" in FAMILIES[family][1],
            tensor_model_parallel_size=tp,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=vpp,
            expert_model_parallel_size=ep,
            expert_tensor_parallel_size=etp,
        )
        ddp = {"use_distributed_optimizer": True, "grad_reduce_in_fp32": True} | dict(ddp)
        self.chunks = [
            DistributedDataParallel(
                config,
                DistributedDataParallelConfig(**ddp),
                Float16Module(config, self._model(stage, seed, frozen)),
            )
            for stage in (range(vpp) if vpp else [None])
        ]
        settings = {"lr": 1e-3, "clip_grad": 0.0, "use_distributed_optimizer": True} | precision
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(**settings | dict(optimizer)), self.chunks
        )
        config.finalize_model_grads_func = finalize_model_grads
        config.grad_scale_func = self.optimizer.scale_loss

    def _model(self, stage, seed, frozen):
        where = {"ignore_virtual": False, "vp_stage": stage}
        model = GPTModel(
            self.config,
            get_gpt_decoder_block_spec(self.config, False, "RMSNorm", vp_stage=stage),
            PADDED_WORDS,
            LENGTH,
            pre_process=parallel_state.is_pipeline_first_stage(**where),
            post_process=parallel_state.is_pipeline_last_stage(**where),
            parallel_output=False,
            share_embeddings_and_output_weights=self.pretrained.tie_word_embeddings,
            position_embedding_type="rope",
            vp_stage=stage,
        )
        # No two rows are alike, and all are large enough to matter to the logits.
        for key, parameter in keyed(model, model.named_parameters()):
            random = torch.Generator().manual_seed(zlib.crc32(repr((seed, key)).encode()))
            values = 0.15 * torch.randn(parameter.shape, generator=random)
            parameter.data.copy_(values + ("norm" in key[0]))
            parameter.requires_grad = not (frozen and re.search(frozen, key[0]))
        return model

    @property
    def models(self):
        return unwrap_model(self.chunks)

    @property
    def parts(self):
        return self.optimizer.chained_optimizers

    def _run(self, tokens, on_logits, *, forward_only):
        def forward(_, model):
            mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
            return model(tokens, torch.arange(LENGTH).expand_as(tokens), mask), on_logits

        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=[iter(()) for _ in self.chunks],
            model=self.chunks,
            num_microbatches=2,
            seq_length=LENGTH,
            micro_batch_size=len(tokens),
            forward_only=forward_only,
        )

    def train(self, *key, scale=1.0):
        """One step. False if Megatron skipped it."""
        tokens = tokens_for(*key, parallel_state.get_data_parallel_rank())

        def loss(logits):
            wanted = tokens.roll(1).flatten()
            return scale * torch.nn.functional.cross_entropy(logits.flatten(0, 1), wanted), {}

        for chunk in self.chunks:
            chunk.train()
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        self._run(tokens, loss, forward_only=False)
        return self.optimizer.step()[0]

    @torch.no_grad()
    def logits(self, tokens):
        """None but on the last pipeline stage."""
        for chunk in self.chunks:
            chunk.eval()
        found = self._run(tokens, lambda x: (x.sum(), x[..., :WORDS]), forward_only=True)
        return found[0] if found else None

    def _state(self, *, is_loading):
        metadata = {
            "distrib_optim_sharding_type": "fully_reshardable",
            "chained_optim_avoid_prefix": True,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }
        state = {
            f"model{at}": model.sharded_state_dict(metadata=metadata)
            for at, model in enumerate(self.models)
        }
        optimizer = self.optimizer.sharded_state_dict(state, is_loading, metadata=metadata)
        return state | {"optimizer": optimizer}

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        dist.barrier()
        dist_checkpointing.save(self._state(is_loading=False), str(folder))

    def load(self, folder):
        state = dist_checkpointing.load(self._state(is_loading=True), str(folder))
        for at, chunk in enumerate(self.chunks):
            chunk.load_state_dict(state[f"model{at}"])
        self.optimizer.load_state_dict(state["optimizer"])


def keyed(model, named):
    """Each tensor's name in the whole model, the dimension that is split, and this rank's part."""
    for name, tensor in named:
        if match := re.match(r"decoder\.layers\.(\d+)\.(.*)", name):
            layer = model.decoder.layers[int(match[1])]
            name = f"decoder.layers.{layer.layer_number - 1}.{match[2]}"
        rank = parallel_state.get_tensor_model_parallel_rank()
        if match := re.search(r"local_experts\.(\d+)", name):
            name = name.replace(match[0], str(layer.mlp.local_expert_indices[int(match[1])]))
            rank = parallel_state.get_expert_tensor_parallel_rank()
        if model.share_embeddings_and_output_weights and name == "output_layer.weight":
            name = "embedding.word_embeddings.weight"
        split = getattr(tensor, "tensor_model_parallel", False)
        key = (name, tensor.partition_dim, rank) if split else (name, None, 0)
        yield key, tensor
