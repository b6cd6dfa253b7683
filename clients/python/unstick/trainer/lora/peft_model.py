"""Finds the LoRA in a model, and refuses what could not be served exactly."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from torch import nn

from unstick.errors import RefusedError
from unstick.trainer import refusals
from unstick.trainer.lora import names
from unstick.trainer.model import Treatment
from unstick.trainer.options import LoraForm
from unstick.trainer.pieces import some, without_wrappers
from unstick.trainer.pretrained import outermost

_UNSERVED_SETTINGS = {
    "bias": "none",
    "lora_bias": False,
    "layer_replication": None,
    "trainable_token_indices": None,
}


@dataclass(frozen=True)
class Lora:
    model: Any
    """The PeftModel."""
    form: LoraForm
    trained: str
    """The adapter's name."""
    layers: dict[str, Any]
    """By the base's name for the weight that each adapts."""
    quantized: frozenset[nn.Module]

    @property
    def treatment(self) -> Treatment:
        if self.form == "adapter":
            rename = functools.partial(names.beside_adapter, trained=self.trained)
            return Treatment(rename, left_alone=self.quantized)
        return Treatment(functools.partial(names.when_merged, trained=self.trained), self.layers)

    def active(self) -> str | None:
        """The adapter that a forward pass would use now."""
        layer = next(iter(self.layers.values()))
        if layer.disable_adapters or not layer.active_adapters:
            return None
        if len(layer.active_adapters) > 1:
            raise RefusedError(f"{some(layer.active_adapters)} are active at once: use one adapter")
        return str(layer.active_adapters[0])

    def scalings(self) -> list[float | None]:
        if merged := [name for name, layer in self.layers.items() if layer.merged]:
            raise RefusedError(
                f"PEFT has merged the adapter into {some(merged)}, which alters the base: call "
                'unmerge_adapter(), and use lora="merged" for whole weights'
            )
        return [layer.scaling.get(self.trained) for layer in self.layers.values()]


def _has_adapters(model: nn.Module) -> bool:
    return any(
        vars(module).get("peft_config")
        or any(base.__module__.startswith("peft.") for base in type(module).__mro__)
        or any(
            name.lower() in ("lora_a", "lora_b") for name in (*module._modules, *module._parameters)
        )
        for module in model.modules()
    )


def _is_quantized(module: nn.Module) -> bool:
    return (
        hasattr(type(module), "quant_state")
        or "quant_state" in vars(module)
        or any(
            not (refusals.is_plain(one) and one.is_floating_point() and one.dtype.itemsize > 1)
            for one in module.parameters(recurse=False)
        )
    )


def _problem_with_layer(layer: Any, form: LoraForm) -> str | None:  # noqa: ANN401
    kinds = {kind.__name__ for kind in type(layer).__mro__}
    if variants := [type(variant).__name__ for variant in layer.lora_variant.values()]:
        return f"uses {variants[0]}, and only plain LoRA is served"
    if "ParamWrapper" in kinds:
        return (
            f"adapts the parameter {layer.parameter_name}, which PEFT merges in 16 bits at each "
            "pass: leave fused experts out of target_modules and target_parameters"
        )
    if "MultiheadAttention" in kinds:
        return "is an nn.MultiheadAttention, into which PEFT merges at each pass"
    if form == "merged" and _is_quantized(layer.get_base_layer()):
        return 'is quantized, so it cannot hold the merge: use lora="adapter"'
    if form == "merged" and kinds.isdisjoint({"Linear", "Embedding"}):
        return f'is a {type(layer).__name__}, and lora="merged" takes linear layers and embeddings'
    return None


def _check_config(config: Any) -> None:  # noqa: ANN401
    if config.peft_type != "LORA":
        raise RefusedError(f"of PEFT's methods only LoRA is served, not {type(config).__name__}")
    for setting, usual in _UNSERVED_SETTINGS.items():
        if (value := getattr(config, setting, usual)) and value != usual:
            raise RefusedError(f"a LoRA with {setting}={value!r} is not served")


def lora_in(model: nn.Module, form: LoraForm | None) -> Lora | None:
    """None for a model without adapters."""
    peft = sys.modules.get("peft")  # If nobody has imported it, this is no PeftModel.
    found: Any = peft and next((m for m in outermost(model) if isinstance(m, peft.PeftModel)), None)
    if not peft or found is None:
        if _has_adapters(model):
            raise RefusedError(
                "this model has adapters but is no peft.PeftModel, so engines would get the base "
                "without them: give attach what peft.get_peft_model returns"
            )
        if form is not None:
            raise RefusedError(f"lora={form!r} is for a peft.PeftModel, and this model has no LoRA")
        return None
    form = form or "adapter"
    if len(active := found.active_adapters) != 1:
        raise RefusedError(f"one adapter must be active, not {len(active)}")
    _check_config(found.peft_config[active[0]])
    layers = {}
    for path, module in found.named_modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            name = names.in_base(without_wrappers(f"{path}.weight"))
            if problem := _problem_with_layer(module, form):
                raise RefusedError(f"{name.removesuffix('.weight')} {problem}")
            layers[name] = module
    if not layers:
        raise RefusedError("the adapter has no LoRA layers")
    quantized = frozenset(filter(_is_quantized, found.modules()))
    return Lora(found, form, active[0], layers, quantized)
