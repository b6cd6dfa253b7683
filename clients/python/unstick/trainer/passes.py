"""Notices where a forward pass begins and ends, whichever module it enters at."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from unstick.trainer.pieces import matches

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

uncompiled: Any = torch.compiler.disable


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _positional_names(module: nn.Module) -> list[str]:
    while (inner := module._modules.get("module") or module._modules.get("_orig_mod")) is not None:
        module = inner
    parameters = inspect.signature(module.forward).parameters.values()
    return [
        one.name
        for one in parameters
        if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
    ]


class Passes:
    """Calls `on_begin` ahead of each forward pass, but not of a recomputation."""

    def __init__(self) -> None:
        self.on_begin: Callable[[], None] = lambda: None
        self.on_end: Callable[[], None] = lambda: None
        self.in_forward = False
        self._outermost: object = None

    def enter(self, entrance: object) -> None:
        if not self.in_forward and not in_backward():
            self.on_begin()
            self.in_forward, self._outermost = True, entrance

    def leave(self, entrance: object) -> None:
        if entrance is self._outermost:
            self.reset()

    @contextlib.contextmanager
    def one(self) -> Iterator[None]:
        block = object()
        self.enter(block)
        try:
            yield
        finally:
            self.leave(block)

    def reset(self) -> None:
        """Hooks do not run when a pass is interrupted by Ctrl-C."""
        was_in, self.in_forward, self._outermost = self.in_forward, False, None
        if was_in:
            self.on_end()

    def watch(
        self,
        model: nn.Module,
        entrances: Iterable[nn.Module],
        undo: contextlib.ExitStack,
        *,
        inputs_as: torch.dtype | None,
        kept_inputs: Sequence[str] = (),
    ) -> None:
        # A deep copy of the model carries these hooks too, so they check whose they are.
        modules = {model, *entrances}
        roots = set(_wrapped_chain(model))
        positional = _positional_names(model) if kept_inputs else []

        def before_root(module: nn.Module, args: Any, kwargs: Any) -> Inputs | None:  # noqa: ANN401
            before(module)
            if inputs_as is None or module not in modules:
                return None
            names = itertools.chain(positional, itertools.repeat(""))
            return tuple(map(cast, names, args)), {n: cast(n, value) for n, value in kwargs.items()}

        def cast(name: str, value: object) -> object:
            is_fp32 = isinstance(value, torch.Tensor) and value.dtype == torch.float32
            return value.to(inputs_as) if is_fp32 and not matches([name], kept_inputs) else value  # type: ignore[attr-defined]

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
