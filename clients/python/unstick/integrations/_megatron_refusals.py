"""What the Megatron integration will not serve."""

from collections.abc import Sequence
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer
from megatron.core.package_info import __version__
from megatron.core.utils import unwrap_model
from torch.torch_version import TorchVersion

from unstick.errors import RefusedError

# Megatron's and transformers' objects, which have no types here.
Chunk = Any
Optimizer = Any
Config = Any

_NO_COPY = "bypasses the copy from fp32 masters to the model, where Unstick rounds"
_QUANTIZES = "has the forward pass quantize the weights, so it would not use the served bits"
_OTHER_LAYOUT = "gives weights a layout or a meaning that they do not have in transformers"

# In the optimizer's config, DDP's or the model's. No release has them all.
_OPTIONS = {
    "use_precision_aware_optimizer": _NO_COPY,
    "optimizer_cpu_offload": _NO_COPY,
    "optimizer_cuda_graph": _NO_COPY,
    "use_layer_wise_distributed_optimizer": _NO_COPY,
    "use_megatron_fsdp": _NO_COPY,
    "use_custom_fsdp": _NO_COPY,
    "fp8_param_gather": _NO_COPY,
    "fp4_param_gather": _NO_COPY,
    "reuse_grad_buf_for_mxfp8_param_ag": _NO_COPY,
    "overlap_param_gather_with_optimizer_step": "gathers weights before all masters have stepped",
    "qk_clip": "rescales weights after they have been published",
    "fp8": _QUANTIZES,
    "fp4": _QUANTIZES,
    "layernorm_zero_centered_gamma": _OTHER_LAYOUT,
    "rotary_interleaved": _OTHER_LAYOUT,
    "attention_output_gate": _OTHER_LAYOUT,
    "moe_mlp_glu_interleave_size": _OTHER_LAYOUT,
    "moe_shared_expert_glu_interleave_size": _OTHER_LAYOUT,
}


def _leaves(optimizer: Optimizer) -> list[Optimizer]:
    if not isinstance(optimizer, ChainedOptimizer):
        return [optimizer]
    return [leaf for one in optimizer.chained_optimizers for leaf in _leaves(one)]


def distributed_optimizers(chunks: Sequence[Chunk], optimizer: Optimizer) -> list[Optimizer]:
    """Those that hold parameters: one for the experts, if they are apart, and one for the rest."""
    if TorchVersion(__version__) < "0.16.0.dev0":
        raise RefusedError(f"Megatron-Core {__version__} is older than 0.16")
    configs = [getattr(one, "config", None) for one in (optimizer, *chunks)]
    configs += [getattr(chunk, "ddp_config", None) for chunk in chunks]
    for name, why in _OPTIONS.items():
        if any(getattr(config, name, None) for config in configs):
            raise RefusedError(f"Megatron's {name} {why}: turn it off")
    for chunk in chunks:
        if not isinstance(chunk, DistributedDataParallel):
            raise RefusedError(
                f"expected Megatron's DistributedDataParallel, not a {type(chunk).__name__}"
            )
        if not isinstance(inner := unwrap_model(chunk), GPTModel):
            raise RefusedError(f"only a GPTModel can be served, not a {type(inner).__name__}")
    leaves = [one for one in _leaves(optimizer) if not getattr(one, "is_stub_optimizer", False)]
    for one in leaves:
        if not isinstance(one, DistributedOptimizer):
            raise RefusedError(
                f"expected Megatron's DistributedOptimizer, not a {type(one).__name__}: "
                "set use_distributed_optimizer"
            )
    if not any(group for one in leaves for group in one.model_float16_groups):
        # Megatron loads no optimizer there, so it would not learn a checkpoint's step.
        raise RefusedError("this rank trains no bf16 or fp16 parameter, and every rank must")
    if {chunk for one in leaves for chunk in one.model_chunks} != set(chunks):
        raise RefusedError("the model must be the list of chunks that the optimizer was made for")
    return leaves


def check_same_model(model: Chunk, config: Config) -> None:
    """What the tensors' shapes do not show."""
    pairs = {
        "num_attention_heads": model.config.num_attention_heads,
        "tie_word_embeddings": model.share_embeddings_and_output_weights,
    }
    if not model.config.multi_latent_attention:
        pairs["num_key_value_heads"] = model.config.num_query_groups
    for name, found in pairs.items():
        if found != (wanted := getattr(config, name)):
            raise RefusedError(f"{name} is {wanted} for transformers, but {found} for Megatron")
