"""What `attach` will not serve, and what it serves only with a warning."""

import warnings
from collections.abc import Collection, Iterable, Sequence

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP1
from torch.torch_version import TorchVersion

from unstick.errors import RefusedError, UnstickWarning
from unstick.trainer.marks import sample_of
from unstick.trainer.model import Master, local_of, unsupported_release
from unstick.trainer.pieces import Piece, matches, some
from unstick.trainer.whole_tensors import Entry

_OLDEST = "2.8"


def check_model(model: nn.Module) -> None:
    if TorchVersion(torch.__version__) < _OLDEST:
        raise unsupported_release(f"it is older than {_OLDEST}")
    if not isinstance(model, nn.Module):
        raise RefusedError(f"expected a torch.nn.Module, not a {type(model).__name__}")
    if next(model.parameters(), None) is None:
        raise RefusedError("the model has no parameters")
    if type(model).__module__.startswith("deepspeed."):
        raise RefusedError("DeepSpeed keeps its own masters: use unstick.integrations.deepspeed")
    if vars(model).get("_is_fsdp_managed_module") and not isinstance(model, FSDPModule | FSDP1):
        raise RefusedError("this is a part of a model that FSDP wraps: give attach the whole")
    for module in model.modules():
        if isinstance(module, nn.DataParallel):
            raise RefusedError("nn.DataParallel is not supported: use DistributedDataParallel")
        if isinstance(module, nn.parallel.DistributedDataParallel) and module.mixed_precision:
            raise RefusedError("DDP's mixed_precision casts the weights itself: leave it out")


def check_parameters(model: nn.Module, left_alone: Collection[nn.Module]) -> None:
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            frozen_aside = module in left_alone and not parameter.requires_grad
            if not frozen_aside and (problem := _problem_with(parameter)):
                raise RefusedError(f"{name} {problem}")


def is_plain(parameter: torch.Tensor) -> bool:
    plain = type(local_of(parameter)) in (torch.Tensor, nn.Parameter)
    return plain or hasattr(parameter, "_is_flat_param")


def _problem_with(parameter: torch.Tensor) -> str | None:
    if nn.parameter.is_lazy(parameter) or parameter.is_meta:
        return "has no values yet: attach after the model is initialized"
    if hasattr(parameter, "ds_id"):
        return "belongs to DeepSpeed: use unstick.integrations.deepspeed.attach"
    if not is_plain(parameter):
        kind = type(local_of(parameter)).__name__
        return f"is a {kind}, and quantized or wrapped tensors are supported only under an adapter"
    if parameter.device.type not in ("cpu", "cuda"):
        return f"is on {parameter.device}, and only cpu and cuda are supported"
    if parameter.requires_grad and parameter.dtype not in (torch.float32, torch.bfloat16):
        return f"is {parameter.dtype}: load the model in float32"
    return None


def _trained_in_bf16(masters: Sequence[Master]) -> list[Master]:
    return [m for m in masters if m.parameter.requires_grad and m.local.dtype == torch.bfloat16]


def check_masters(masters: Sequence[Master], pieces: Sequence[Piece], served: torch.dtype) -> None:
    if served == torch.float16 and (bare := _trained_in_bf16(masters)):
        raise RefusedError(
            f"{some(master.name for master in bare)}: trained in bf16, but mode fp16 serves only "
            "float32 masters as float16. Load the model in float32"
        )
    # Under FSDP with no policy, every parameter would count as one that is kept in fp32.
    if all(piece.forward is None for piece in pieces) and all(
        master.local.dtype == torch.float32 for master in masters
    ):
        raise RefusedError(
            "the forward pass uses every parameter in float32, so there is nothing to round. "
            f"Give FSDP a policy with param_dtype={served}, and keep only a few tensors"
        )


def warn_of_idle_patterns(keep: Sequence[str], names: Sequence[str]) -> None:
    for pattern in keep:
        if not matches(names, [pattern]):
            message = f"the keep pattern {pattern!r} matches no tensor"
            warnings.warn(message, UnstickWarning, stacklevel=3)


def share_stuck(weights: torch.Tensor, rate: float) -> float:
    """Of bf16 `weights`, the share that rounds back to where it was after moving by `rate`."""
    moved = (weights.float().abs() + rate).bfloat16()
    return float((moved == weights.abs()).float().mean())


def warn_of_missing_masters(masters: Sequence[Master], rate: float) -> None:
    bare = _trained_in_bf16(masters)
    if not bare:
        return
    sample = torch.cat([sample_of(master.local.detach()).cpu() for master in bare])
    warnings.warn(
        f"{some(master.name for master in bare)}: trained in bf16 with no fp32 masters, and "
        f"published as they are. An update the size of the learning rate, {rate:g}, is under half "
        f"a bf16 step for about {share_stuck(sample, rate):.0%} of these weights, so the optimizer "
        "loses it before Unstick sees it. Load the model in float32",
        UnstickWarning,
        stacklevel=3,
    )


def check_shapes(pieces: Iterable[Piece], entries: Iterable[Entry]) -> None:
    shapes = {entry.names: entry.shape for entry in entries}
    for piece in pieces:
        if piece.shape != shapes.get(piece.names, piece.shape):
            raise RefusedError(
                f"{piece.name} had the shape {list(shapes[piece.names])} at attach, and now has "
                f"{list(piece.shape)}: resize a model before attaching it"
            )
