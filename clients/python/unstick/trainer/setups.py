"""Chooses the set-up for a model."""

import contextlib
import weakref
from collections.abc import Sequence

from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from unstick.errors import RefusedError
from unstick.trainer import refusals
from unstick.trainer.fsdp1 import Fsdp1
from unstick.trainer.fsdp2 import Fsdp2
from unstick.trainer.model import ModelSetup, Treatment
from unstick.trainer.pieces import Rounding
from unstick.trainer.plain import Plain

_claimed: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def claim(model: nn.Module, undo: contextlib.ExitStack) -> None:
    modules = list(model.modules())
    if any(module in _claimed for module in modules):
        raise RefusedError("the model is attached already, or observed: close that first")
    _claimed.update(modules)
    undo.callback(_claimed.difference_update, modules)


def setup_for(
    model: nn.Module,
    rounding: Rounding | None,
    keep: Sequence[str],
    treatment: Treatment,
    *,
    first_rank: bool,
) -> ModelSetup:
    """It is not installed yet."""
    refusals.check_parameters(model, treatment.left_alone)
    first = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
    second = any(isinstance(module, FSDPModule) for module in model.modules())
    if first and second:
        raise RefusedError("the model mixes FSDP1 and FSDP2")
    kind = Fsdp1 if first else Fsdp2 if second else Plain
    return kind(model, rounding, keep, treatment, first_rank=first_rank)
