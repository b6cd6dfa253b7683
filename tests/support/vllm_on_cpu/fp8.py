"""PyTorch in the place of vLLM's block-fp8 kernels, which need AMX or a GPU.

The layers, their loaders and their post-processing are vLLM's. Activations stay in bf16.
"""

import torch
from vllm import _cpu_ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.kernels.linear.fp8.block_base import Fp8BlockLinearKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.platforms import PlatformEnum

from support.vllm_on_cpu import kernels


def _values(weight, scales):
    wide = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return weight.float() * wide[..., : weight.shape[-2], : weight.shape[-1]]


def _flipped(weight):
    """Reverses the rows, where the real packing cuts tiles."""
    return weight.view(torch.uint8).flip(1).view(weight.dtype)


class _Linear(Fp8BlockLinearKernel):
    """It keeps the checkpoint's layout, as the CUTLASS and Triton kernels do."""

    apply_input_quant = False

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    @classmethod
    def executed_activation_key(cls, activation_quant_key):
        return None

    def apply_block_scaled_mm(self, A, B, As, Bs):
        return kernels.linear(A, _values(B, Bs))


def _experts(out, x, w13, w2, weights, experts, _, w13_scales, w2_scales, *rest):
    packed = (_values(_flipped(w), s).flip(1) for w, s in ((w13, w13_scales), (w2, w2_scales)))
    _cpu_ops.cpu_fused_moe(out, x, *packed, None, None, weights, experts, "silu")


linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [_Linear]
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.prepare_fp8_moe_layer_for_cpu = lambda w13, w2: (_flipped(w13), _flipped(w2))
cpu_moe.fused_experts_cpu = _experts
