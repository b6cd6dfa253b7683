"""The language model, with 16-bit matrix products that are fast on any CPU."""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from .task import Problems


class _Product(torch.autograd.Function):
    """As on a tensor core: 16-bit operands and results, summed in fp32."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:  # noqa: ANN401
        # Widening the weight again is cheaper than keeping an fp32 copy of the model.
        context.save_for_backward(x, weight)
        return (x.float() @ weight.float().T).to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:  # noqa: ANN401
        x, weight = context.saved_tensors
        wide = gradient.float()
        of_weight = (wide.T @ x.float()).to(weight.dtype) if context.needs_input_grad[1] else None
        return (wide @ weight.float()).to(x.dtype), of_weight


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


def log_probabilities(model: nn.Module, problems: Problems, *, wide: bool = False) -> Tensor:
    """Of every token, at each place of each right answer. If `wide`, activations are fp32."""
    tokens, places = torch.cat(problems, 1)[:, :-1], problems.answers.shape[1]
    inputs = {"input_ids": tokens}
    if wide:
        inputs = {"inputs_embeds": model.get_input_embeddings()(tokens).float()}  # type: ignore[operator]
    logits: Tensor = model(**inputs, logits_to_keep=places, use_cache=False).logits
    return logits.double().log_softmax(-1)
