"""The two ways in which the rollout model comes by fp8 weights. It computes with their values."""

import math

import torch
from torch import Tensor, nn

import unstick
from unstick import _fp8

_BLOCK = 128


def linear_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight for name, weight in model.named_parameters() if "_proj." in name}


def load_fp8(subscriber: unstick.Subscriber, model: nn.Module) -> unstick.Version:
    """Takes the bytes and their scales, as an engine does that was started from an fp8 folder."""
    weights = linear_weights(model)
    scales = {
        f"{name}_scale_inv": torch.empty([math.ceil(side / _BLOCK) for side in weight.shape])
        for name, weight in weights.items()
    }
    codes = {name: _fp8.bytes_within(weight.data) for name, weight in weights.items()}
    version = subscriber.load_into(dict(model.named_parameters()) | codes | scales)
    exponents = (int(math.log2(torch.unique(scale).item())) for scale in scales.values())
    _fp8.widen(list(zip(weights.values(), exponents, strict=True)))
    return version


def quantize(weight: Tensor) -> None:
    """As an engine does for itself: to nearest, with the least power of two for each block."""
    for band in torch.split(weight, _BLOCK):
        values = band.float()
        peaks = nn.functional.max_pool1d(values.abs().amax(0)[None], _BLOCK, ceil_mode=True)[0]
        scales = (peaks / 448).log2().ceil().exp2().repeat_interleave(_BLOCK)[: band.shape[1]]
        binades = (values.view(torch.int32) & 0x7F800000).view(torch.float32)
        # Adding this leaves three bits after the point, as PyTorch's slower cast to e4m3 does.
        large = binades.clamp_(min=scales / 64).mul_(1.5 * 2**20)
        band.copy_(values.add_(large).sub_(large))
