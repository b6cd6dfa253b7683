"""What verl's Megatron engine needs on a CPU, beyond what Megatron and verl each need.

verl imports it through VERL_USE_EXTERNAL_MODULES.
"""

import support.megatron_on_cpu  # noqa: I001
import support.verl_on_cpu  # noqa: F401

import torch
from mbridge.core import llm_bridge
from megatron.core import tensor_parallel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.tensor_parallel import random
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.identity_op import IdentityOp


class NormAndLinear(tensor_parallel.ColumnParallelLinear):
    """Transformer Engine's layer, whose names are the only ones that mbridge knows."""

    def __init__(self, input_size, *args, config, **kwargs):
        super().__init__(input_size, *args, config=config, **kwargs)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(input_size))
        self.layer_norm_weight.sequence_parallel = config.sequence_parallel

    def forward(self, inputs):
        weight, eps = self.layer_norm_weight, self.config.layernorm_epsilon
        return super().forward(torch.nn.functional.rms_norm(inputs, weight.shape, weight, eps))


class Attention(DotProductAttention):
    """verl's mask marks the padding at the end, which causal attention can do without."""

    def forward(self, query, key, value, _, **kwargs):
        return super().forward(query, key, value, None, **kwargs)


def _block(config, use_transformer_engine, vp_stage=None):
    block = get_gpt_decoder_block_spec(config, False, "RMSNorm", vp_stage=vp_stage)
    for layer in (one.submodules for one in block.layer_specs):
        layer.input_layernorm = layer.pre_mlp_layernorm = IdentityOp
        attention = layer.self_attention.submodules
        attention.core_attention, attention.linear_qkv = Attention, NormAndLinear
        layer.mlp.submodules.linear_fc1 = NormAndLinear
    return block


llm_bridge.get_gpt_decoder_block_spec = _block
torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()
torch.cuda.manual_seed = random._set_cuda_rng_state = lambda *_, **__: None
torch.nn.Module.cuda = lambda module, *_: module
torch.Tensor.pin_memory = lambda tensor: tensor
