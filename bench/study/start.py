"""The trainer's model at step 0, and its masters."""

import subprocess
import tempfile
from collections.abc import Iterator

import torch
import transformers
from torch import Tensor, nn

from .plan import Plan
from .policy import load_model
from .sync import executable


def _from_fp8(name: str, dtype: torch.dtype) -> nn.Module:
    """The values of an fp8 checkpoint, which the product makes and reads."""
    with tempfile.TemporaryDirectory() as folder:
        original = f"{folder}/original"
        transformers.AutoModelForCausalLM.from_pretrained(name).save_pretrained(original)
        for served, source in (("fp8", original), ("bf16", f"{folder}/fp8")):
            command = [executable(), "round", source, f"{folder}/{served}", "--format", served]
            subprocess.run(
                [*command, "--mode", "nearest", "--step", "0"], check=True, capture_output=True
            )
        return load_model(f"{folder}/bf16", dtype, "sdpa")


@torch.no_grad()
def _move_off_the_grid(model: nn.Module) -> None:
    """To anywhere within half a bf16 step, as after a long run. The cast stays what it was."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        bits = parameter.view(torch.int32)
        shifts = torch.randint(-0x7FFF, 0x8000, bits.shape, generator=generator, dtype=bits.dtype)
        bits += shifts * (parameter != 0)


def trainer_for(plan: Plan, dtype: torch.dtype, seed: int) -> nn.Module:
    model = (
        _from_fp8(plan.model, dtype)
        if plan.start == "fp8"
        else load_model(plan.model, dtype, "sdpa")
    )
    if plan.start == "off-grid":
        _move_off_the_grid(model)
    if not plan.lora_rank:
        return model
    import peft

    torch.manual_seed(seed)
    rank = plan.lora_rank
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear")
    return peft.get_peft_model(model, config)


def masters_of(trainer: nn.Module) -> Iterator[Tensor]:
    """In the order of the base model's parameters, each merged with its adapter."""
    for name, parameter in trainer.named_parameters():
        path, adapted, _ = name.partition(".base_layer.")
        if adapted:
            layer = trainer.get_submodule(path)
            yield parameter.detach() + layer.get_delta_weight("default").detach()  # type: ignore[operator]
        elif ".lora_" not in name:
            yield parameter.detach()
