"""`attach`: a Bridge that a model's forward passes and its optimizer's steps drive."""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.optim import Optimizer

from unstick.errors import RefusedError, UnstickWarning
from unstick.trainer import optimizers, pretrained, refusals
from unstick.trainer.bridge import Bridge, State
from unstick.trainer.fsdp1 import Fsdp1
from unstick.trainer.fsdp2 import Fsdp2
from unstick.trainer.in_place import MastersInPlace
from unstick.trainer.joining import Terms, terms_of
from unstick.trainer.model import ModelSetup
from unstick.trainer.options import Keywords, Options, check_count, options_of
from unstick.trainer.passes import uncompiled
from unstick.trainer.pieces import Piece
from unstick.trainer.plain import Plain
from unstick.trainer.ranks import Ranks

if TYPE_CHECKING:
    from typing_extensions import Unpack

_attached: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class ModelBridge(Bridge):
    """What `attach` returns."""

    def __init__(
        self,
        setup: ModelSetup,
        held_by: list[Optimizer],
        step: Callable[[], int] | None,
        options: Options,
        terms: Terms,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._model, self._optimizers = setup, held_by
        self._counts_steps = step is None
        self._stepped: set[Optimizer] = set()
        self._trained = False  # There has been a training forward pass since the last step.
        self._announced: int | None = None  # The last step that all ranks went to together.
        self._layout_problem = ""

        def current() -> int:
            return optimizers.step_of(held_by) if step is None else check_count("step()", step())

        super().__init__(setup, current, options, terms, ranks, stack)
        hooks = self._stack
        self._in_place = MastersInPlace(setup.pieces() if self._channel.reads_in_place else [])
        hooks.callback(self._in_place.end)
        inputs_as = terms.rounding.dtype if isinstance(setup, Plain) else None
        setup.passes.on_begin = self._before_forward
        setup.passes.watch(
            setup.model,
            setup.entrances(),
            hooks,
            inputs_as=inputs_as,
            kept_inputs=options.keep_inputs,
        )
        for optimizer in held_by:
            hooks.enter_context(optimizer.register_step_pre_hook(uncompiled(self._before_step)))
            hooks.enter_context(optimizer.register_step_post_hook(uncompiled(self._after_step)))
        if options.overlap:
            # Checkpoints are loaded through one or the other, into masters still being read.
            model: Any = setup.model
            hooks.enter_context(model.register_state_dict_pre_hook(lambda *_: self._settle()))
            hooks.enter_context(model.register_load_state_dict_pre_hook(lambda *_: self._settle()))

    @contextlib.contextmanager
    def computing(self) -> Iterator[None]:
        """Counts as one forward pass, for code outside the model that reads its weights."""
        self._check_open()
        with self._model.passes.one():
            yield

    def _completed(self, options: Options, terms: Terms) -> Options:
        if (model := pretrained.pretrained_in(self._model.model)) is None:
            return options
        if self._ranks.rank == 0:
            options = replace(
                options, files=pretrained.files_of(model, options, terms.rounding.dtype)
            )
        if options.layout is None:
            try:
                return replace(options, layout=pretrained.layout_of(model, self._entries))
            except Exception as error:  # Training does not depend on it.
                self._layout_problem = (
                    f"transformers' conversion to a checkpoint cannot be followed: {error}"
                )
                message = (
                    f"{self._layout_problem}. Files and engines will get the tensors as the live "
                    "model has them. Give layout= to describe the checkpoint, "
                    "or layout=[] to accept that"
                )
                warnings.warn(message, UnstickWarning, stacklevel=5)
        return options

    def _check_savable(self) -> None:
        if self._layout_problem:
            raise RefusedError(f"{self._layout_problem}: give attach a layout=")

    def _observe(self) -> State:
        state = super()._observe()
        if state != self._filled:
            optimizers.check_holds(self._optimizers, self._model.parameters())
        return state

    def _to_publish(self) -> Sequence[Piece]:
        return self._in_place.place(self._pieces())

    def _begin_publishing(self) -> None:
        self._announced = self._step()
        super()._begin_publishing()

    def _before_forward(self) -> None:
        # Not at attach, which may come before a checkpoint is loaded, nor for an evaluation,
        # which one rank may run alone.
        if torch.is_grad_enabled():
            self._trained = True
            if self._stepped and self._rounding.dtype == torch.float16:
                # A loss scaler has skipped the other optimizers. Left to catch up, they would
                # from now on complete each step halfway through the next.
                self._complete_step()
            if (step := self._step()) != self._announced:
                self._announced = step
                self._advance(resumed=True)
        self._refresh()
        self._last_pass = self._forward_weights()

    def _before_step(self, *_: object) -> None:
        self._model.passes.reset()
        self._settle()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # To make a fresh optimizer's state, PyTorch's checkpointing takes a step at rate 0.
        rehearsal = not self._trained and optimizers.is_standing_still(optimizer)
        if not rehearsal:
            self._stepped.add(optimizer)
        if len(self._stepped) == len(self._optimizers):
            self._trained = False
            self._complete_step()
        elif rehearsal and self._counts_steps:
            optimizers.count_step(self._optimizers, by=0)

    def _complete_step(self) -> None:
        if self._counts_steps:
            optimizers.count_step(self._optimizers, by=1)
        self._stepped.clear()
        self._announced = self._step()
        self._advance()


def _setup_for(model: nn.Module, terms: Terms, rank: int) -> ModelSetup:
    first = any(isinstance(module, FullyShardedDataParallel) for module in model.modules())
    second = any(isinstance(module, FSDPModule) for module in model.modules())
    if first and second:
        raise RefusedError("the model mixes FSDP1 and FSDP2")
    kind = Fsdp1 if first else Fsdp2 if second else Plain
    return kind(model, terms.rounding, terms.keep, first_rank=rank == 0)


def attach(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    step: Callable[[], int] | None = None,
    **keywords: "Unpack[Keywords]",
) -> ModelBridge:
    """Collective. Makes `model` compute with the 16-bit weights that the engines are served.

    Call it once the model is wrapped and the optimizer is made. The optimizer goes on updating
    the fp32 parameters.

    Args:
        model: In float32. Plain, or under DDP, FSDP1 or FSDP2.
        optimizer: One, or all those that make up a step.
        step: Returns the number of steps taken. Default: the optimizer's own count.
        address: Of a sidecar. Default: UNSTICK_ADDRESS, or else sidecars are started for this job.
        run, seed, mode, redraw_every, keep, afresh: As for Publisher.
        files, layout: As for Publisher. Default: a transformers model's own, to which a tokenizer
            or processor in `files` is added.
        keep_inputs: Glob patterns of the arguments of `forward` that stay float32. Without FSDP
            the others are cast to the served dtype. With it, its own policy decides.
        publish_every: Which steps become versions. With None, only those of `Bridge.publish`.
        max_ahead: Makes a step wait until no engine is more than this many versions behind.
        overlap: Lets a step return while the masters are still being read. Until the next forward
            pass, they must then be written only by the optimizer or through a state dict.
        timeout: The longest wait for the sidecars or the engines, in seconds.
        listen, insecure: Where sidecars that attach starts listen, and whether that may be beyond
            loopback without TLS and tokens. Default: a private socket.
        credentials: As for Publisher.
        http: HOST:PORT at which sidecars that attach starts serve the status page and /metrics.
        process_group: The trainer's ranks, if they are not the whole world.
    """
    options = options_of(keywords)
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(contextlib.closing(Ranks(options.process_group)))
        with ranks.together():
            refusals.check_model(model)
            held_by = optimizers.unwrapped(optimizer)
            modules = list(model.modules())
            if any(module in _attached for module in modules):
                raise RefusedError("the model is attached already: close that bridge first")
        _attached.update(modules)
        stack.callback(_attached.difference_update, modules)

        terms = terms_of(options, ranks)
        with ranks.together():
            setup = _setup_for(model, terms, ranks.rank)
            if options.keep_inputs and not isinstance(setup, Plain):
                raise RefusedError(
                    "under FSDP its own policy casts inputs: in place of keep_inputs, turn off "
                    "its cast_forward_inputs or cast_root_forward_inputs"
                )
            stack.callback(setup.remove)
            setup.install()
            optimizers.check_holds(held_by, setup.parameters())
            refusals.check_masters(setup.masters(), setup.pieces(), terms.rounding.dtype)
        with ranks.together():
            setup.probe()
        refusals.warn_of_missing_masters(setup.masters(), optimizers.peak_rate(held_by))
        if ranks.rank == 0:
            names = [name for piece in setup.pieces() for name in piece.names]
            refusals.warn_of_idle_patterns(options.keep or (), names)
        return ModelBridge(setup, held_by, step, options, terms, ranks, stack)
