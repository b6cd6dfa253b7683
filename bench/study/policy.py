"""The language model, with 16-bit matrix products that are fast on any CPU."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn


class _Product(torch.autograd.Function):
    """As on a tensor core: 16-bit operands and results, summed in fp32."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:  # noqa: ANN401
        # Widening the weight again is cheaper than keeping an fp32 copy of the model.
        context.save_for_backward(x, weight)
        return (x.float() @ weight.float().T).to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:  # noqa: ANN401
        x, weight = context.saved_tensors
        wide = gradient.float()
        return (wide @ weight.float()).to(x.dtype), (wide.T @ x.float()).to(weight.dtype)


def _linear(layer: nn.Linear, x: Tensor) -> Tensor:
    y: Tensor = _Product.apply(x.flatten(0, -2), layer.weight).view(*x.shape[:-1], -1)
    return y if layer.bias is None else y + layer.bias


def load_model(name: str, dtype: torch.dtype, attention: str) -> nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model: nn.Module = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation=attention
    )
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            vars(layer)["forward"] = functools.partial(_linear, layer)
    return model


def log_probabilities(model: nn.Module, prompts: Tensor) -> Tensor:
    """Of every token that could follow each prompt."""
    logits: Tensor = model(prompts, logits_to_keep=1, use_cache=False).logits
    return logits[:, 0].double().log_softmax(-1)
