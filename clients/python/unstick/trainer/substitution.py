"""While a model computes, `module.weight` is the served tensor and not the master.

It is a property of the module's class. So it holds whoever reads it, be it a parent module or a
checkpointed function, while state dicts, optimizers and DDP go on seeing the fp32 parameter.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch
from torch import nn

from unstick.trainer.passes import Passes, in_backward

Slot = tuple[nn.Module, str]
"""A module, and the attribute under which it holds a tensor."""


class Substitute(Protocol):
    def read(self, parameter: torch.Tensor) -> torch.Tensor:
        """What to compute with in place of `parameter`, which gets its gradient."""


class _Substitutes:
    """One module's, by attribute."""

    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.by_attribute: dict[str, Substitute] = {}
        self.dtype: torch.dtype | None = None

    @property
    def stand_in(self) -> bool:
        return torch.compiler.is_compiling() or self.passes.in_forward or in_backward()

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the model, such as a reference policy, is an ordinary one."""


def _property(attribute: str) -> property:
    def get(module: Any) -> Any:  # noqa: ANN401
        parameter, ours = module._parameters[attribute], module._unstick
        if ours is None or not ours.stand_in:
            return parameter
        return ours.by_attribute[attribute].read(parameter)

    return property(get)


def _dtype_property(base: Any) -> property:  # noqa: ANN401
    """A transformers model casts its inputs to the dtype of its first parameter."""

    def get(module: Any) -> Any:  # noqa: ANN401
        ours = module._unstick
        if ours is None or ours.dtype is None or not ours.stand_in:
            return base.dtype.fget(module)
        return ours.dtype

    return property(get)


def _generate_method(base: Any) -> Callable[..., object]:  # noqa: ANN401
    """It counts as one pass, since it may encode images outside `forward`."""

    @functools.wraps(base.generate)
    def generate(module: Any, *args: object, **kwargs: object) -> object:  # noqa: ANN401
        with (
            torch.no_grad(),
            module._unstick.passes.one() if module._unstick else contextlib.nullcontext(),
        ):
            return base.generate(module, *args, **kwargs)

    return generate


def _tells_dtype(kind: type) -> bool:
    return isinstance(found := getattr(kind, "dtype", None), property) and found.fset is None


@functools.cache
def _subclass(base: type, attributes: tuple[str, ...]) -> type:
    """It keeps the name of `base`, by which libraries recognize their layers."""
    members: dict[str, object] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    if _tells_dtype(base):
        members["dtype"] = _dtype_property(base)
        if hasattr(base, "generate"):
            members["generate"] = _generate_method(base)
    return type(base.__name__, (base,), members | {name: _property(name) for name in attributes})


def substitute(
    substitutes: Mapping[Slot, Substitute],
    passes: Passes,
    undo: contextlib.ExitStack,
    modules: Iterable[nn.Module] = (),
    dtype: torch.dtype | None = None,
) -> None:
    """Those of `modules` that have a `dtype` of float32 give `dtype` meanwhile."""
    by_module: dict[nn.Module, _Substitutes] = {}
    for (module, attribute), one in substitutes.items():
        by_module.setdefault(module, _Substitutes(passes)).by_attribute[attribute] = one
    for module in modules:
        if _tells_dtype(type(module)) and module.dtype == torch.float32:
            by_module.setdefault(module, _Substitutes(passes)).dtype = dtype
    for module, ours in by_module.items():
        base: type = type(module)
        vars(module)["_unstick"] = ours
        undo.callback(_restore, module, base)
        module.__class__ = _subclass(base, tuple(ours.by_attribute))


def _restore(module: nn.Module, base: type) -> None:
    module.__class__ = base
    del vars(module)["_unstick"]
