"""Notices where a forward pass begins and ends, whichever module it enters at."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

uncompiled: Any = torch.compiler.disable


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _cast(value: object, dtype: torch.dtype) -> object:
    if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
        return value.to(dtype)
    return value


class Passes:
    """Calls `on_begin` ahead of each forward pass, but not of a recomputation."""

    def __init__(self) -> None:
        self.on_begin: Callable[[], None] = lambda: None
        self.in_forward = False
        self._outermost: object = None

    def enter(self, entrance: object) -> None:
        if not self.in_forward and not in_backward():
            self.on_begin()
            self.in_forward, self._outermost = True, entrance

    def leave(self, entrance: object) -> None:
        if entrance is self._outermost:
            self.reset()

    def reset(self) -> None:
        """Hooks do not run when a pass is interrupted by Ctrl-C."""
        self.in_forward, self._outermost = False, None

    def watch(
        self,
        model: nn.Module,
        entrances: Iterable[nn.Module],
        undo: contextlib.ExitStack,
        *,
        inputs_as: torch.dtype | None,
    ) -> None:
        # A deep copy of the model carries these hooks too, so they check whose they are.
        modules = {model, *entrances}
        roots = set(_wrapped_chain(model))

        def before_root(module: nn.Module, args: Any, kwargs: Any) -> Inputs | None:  # noqa: ANN401
            before(module)
            if inputs_as is None or module not in modules:
                return None
            named = {name: _cast(value, inputs_as) for name, value in kwargs.items()}
            return tuple(_cast(value, inputs_as) for value in args), named

        def before(module: nn.Module, *_: object) -> None:
            if not torch.compiler.is_compiling() and module in modules:
                self.enter(module)

        def after(module: nn.Module, *_: object) -> None:
            if not torch.compiler.is_compiling():
                self.leave(module)

        for module in modules:
            # The root's hooks run even in compiled code. The others must not break its graph.
            if module in roots:
                hook = uncompiled(before_root)
                first = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
                last = module.register_forward_hook(uncompiled(after), always_call=True)
            else:
                first = module.register_forward_pre_hook(before, prepend=True)
                last = module.register_forward_hook(after, always_call=True)
            undo.enter_context(first)
            undo.enter_context(last)


def _wrapped_chain(model: nn.Module) -> Iterable[nn.Module]:
    """The model and what it wraps, down to where compiled code begins."""
    yield model
    for wrapped in ("module", "_fsdp_wrapped_module"):
        if (inner := model._modules.get(wrapped)) is not None:
            yield from _wrapped_chain(inner)
