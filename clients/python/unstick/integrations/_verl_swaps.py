"""verl's asynchronous trainers swap older masters in, to compute the old log-probabilities.

Rounded at the current step, those would not give the bits that were served. So each copy that verl
makes of an attached model also holds its step, which comes back with it.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from verl.utils import fsdp_utils

from unstick.errors import RefusedError
from unstick.trainer.steps import Steps

Copy = dict[str, Any]

_STEP = "unstick step"  # verl looks up only the names of parameters.

_of_model: "weakref.WeakKeyDictionary[nn.Module, StepOfMasters]" = weakref.WeakKeyDictionary()


class StepOfMasters:
    """The optimizer's count, or while a copy is swapped in, the count at which that was made."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._steps = Steps([optimizer], None)
        self._steps.watch(contextlib.ExitStack(), before=lambda: None, after=lambda: None)
        self._swapped: int | None = None
        _of_model[model] = self

    def __call__(self) -> int:
        return self._steps.current() if self._swapped is None else self._swapped

    def swap(self, step: int | None) -> None:
        self._swapped = None if step == self._steps.current() else step

    def end_swap(self) -> None:
        self._swapped = None

    def begin_training(self) -> None:
        """Whatever masters the model has are now the run's."""
        self.end_swap()
        self._steps.note_training_pass(may_skip=False)

    def check_current(self) -> None:
        if self._swapped is not None:
            raise RefusedError(
                f"the masters of step {self._swapped} are swapped in, and must not be published "
                f"in place of step {self._steps.current()}'s: restore those first"
            )


def _noting_step(save: Callable[[nn.Module], Any]) -> Callable[[nn.Module], object]:
    @functools.wraps(save)
    def save_with_step(model: nn.Module) -> object:
        saved = save(model)
        if (step := _of_model.get(model)) is not None:
            copy = saved
            if isinstance(saved, tuple):
                copy = saved[0]
                _detach(copy, model)
            copy[_STEP] = step()
        return saved

    return save_with_step


def _detach(copy: Copy, model: nn.Module) -> None:
    """Under FSDP2, verl's copy of masters in host memory shares their memory."""
    for name, parameter in model.named_parameters():
        if parameter.is_cpu:
            tensor, placement = copy[name]
            copy[name] = tensor.clone(), placement


def _restoring_step(load: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(load)
    def load_with_step(
        model: nn.Module, cpu_sharded_state: Copy, *args: object, **kwargs: object
    ) -> None:
        load(model, cpu_sharded_state, *args, **kwargs)
        if (step := _of_model.get(model)) is not None:
            step.swap(cpu_sharded_state.get(_STEP))

    return load_with_step


def follow_swaps() -> None:
    """A worker looks these up at its first swap."""
    for strategy in ("fsdp1", "fsdp2"):
        save, load = (f"{strategy}_sharded_{action}_cpu" for action in ("save_to", "load_from"))
        setattr(fsdp_utils, save, _noting_step(getattr(fsdp_utils, save)))
        setattr(fsdp_utils, load, _restoring_step(getattr(fsdp_utils, load)))
