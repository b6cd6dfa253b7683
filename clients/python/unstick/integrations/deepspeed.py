"""DeepSpeed: `unstick.integrations.deepspeed.attach(engine)`, on every rank."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from unstick.errors import RefusedError
from unstick.integrations._deepspeed_masters import Engine
from unstick.integrations._deepspeed_refusals import check_engine, check_masters_match
from unstick.integrations._deepspeed_setup import DeepSpeedSetup
from unstick.trainer import Bridge, Keywords
from unstick.trainer.joining import Terms, terms_of
from unstick.trainer.options import Options, options_of
from unstick.trainer.passes import uncompiled
from unstick.trainer.ranks import Ranks
from unstick.trainer.saving import write_record
from unstick.trainer.setups import claim

if TYPE_CHECKING:
    from typing_extensions import Unpack

Call = Callable[[], Any]
Arguments = dict[str, Any]


class DeepSpeedBridge(Bridge):
    """What `attach` returns."""

    def __init__(
        self,
        engine: Engine,
        setup: DeepSpeedSetup,
        options: Options,
        terms: Terms,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._engine, self._weights = engine, setup
        self._announced = False  # The masters have been offered since they were loaded.
        self._checked: object = None  # How things stood at the last pass that was checked.

        def steps_applied() -> int:
            return int(engine.global_steps - engine.skipped_steps)

        # A deep copy of the model carries this hook too.
        def before_forward(module: object, _: object) -> None:
            if module is engine.module:
                self._before_forward()

        super().__init__(setup, engine.module, steps_applied, options, terms, ranks, stack)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._stack.enter_context(
                engine.module.register_forward_pre_hook(uncompiled(before_forward), prepend=True)
            )
            self._wrap("_take_model_step", self._take_step)
            self._wrap("load_checkpoint", self._load)
            self._wrap("save_checkpoint", self._save)
            self._refresh()
            on_failure.pop_all()

    def record_rounding(self, folder: str | os.PathLike[str]) -> None:
        """As `Bridge.record_rounding`. DeepSpeed's tools save frozen weights in either dtype."""
        if self._ranks.rank == 0:
            pieces = [p for p in self._weights.pieces() if p.master.dtype != self._rounding.dtype]
            write_record(Path(folder), self._served(), pieces)

    def _wrap(self, name: str, around: Callable[[Call, Arguments], object]) -> None:
        """Once closed it passes calls on, since others may have wrapped it in turn."""
        engine, method = self._engine, getattr(self._engine, name)
        signature = inspect.signature(method)

        @functools.wraps(method)
        def wrapper(*args: object, **kwargs: object) -> object:
            call = functools.partial(method, *args, **kwargs)
            if self.closed:
                return call()
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            return around(call, given.arguments)

        def unwrap() -> None:
            if getattr(engine, name) is wrapper:
                setattr(engine, name, method)

        setattr(engine, name, wrapper)
        self._stack.callback(unwrap)

    def _take_step(self, call: Call, _: Arguments) -> None:
        before = self.step
        with self._weights.masters.without_gathering():
            call()
        if self.step != before:
            self._weights.overwrites += 1
            self._announce(resumed=not self._announced)

    def _load(self, call: Call, given: Arguments) -> object:
        if not (
            self._engine.zero_optimization()
            or given["load_optimizer_states"]
            or given["load_module_only"]
        ):
            raise RefusedError(
                "at stage 0, load_optimizer_states=False leaves the masters as they are, and they "
                "would replace the loaded weights: use load_module_only=True"
            )
        path, _ = result = call()
        if path is not None:
            self._weights.overwrites += 1
            self._announced = False
            self.follow_record(Path(path).parent, if_any=True)
            self._refresh()
        return result

    def _save(self, call: Call, given: Arguments) -> object:
        result = call()
        tag = f"global_step{self._engine.global_steps}" if given["tag"] is None else given["tag"]
        self.record_rounding(Path(given["save_dir"], str(tag)))
        return result

    def _before_forward(self) -> None:
        writes = self._weights.writes()
        checked = self._checked == (self._progress, writes)
        if checked and not torch.is_grad_enabled():  # `generate` comes here for every token.
            return
        if not self._weights.is_as_shared():
            raise RefusedError(
                "the model's weights were changed outside DeepSpeed's step and load_checkpoint, "
                "so they are not the served ones. To keep the change, call "
                "engine.optimizer.refresh_fp32_params(). Then call publish() on every rank"
            )
        # Not for an evaluation, which one rank may run alone.
        if torch.is_grad_enabled() and not self._announced:
            self._announce(resumed=True)
        self._last_pass = self._progress.rounded(self._moment())
        self._checked = self._progress, writes

    def _announce(self, *, resumed: bool) -> None:
        self._announced = True
        try:
            self._advance(resumed=resumed)
        finally:
            self._refresh()

    def _begin_publishing(self) -> None:
        self._announced = True
        super()._begin_publishing()

    def _refresh(self) -> None:
        """Collective, since the ranks compute with each other's parts."""
        with self._ranks.together():
            super()._refresh()
        if self._ranks.any(self._weights.written)[0]:
            self._weights.share()


def attach(engine: Engine, **keywords: "Unpack[Keywords]") -> DeepSpeedBridge:
    """Collective. Makes a DeepSpeed engine compute with the weights that are served.

    It takes the options of `unstick.attach`, except `step`, `keep_inputs` and `lora`. The step is
    the engine's count of the optimizer steps that it did not skip.
    """
    options = options_of(keywords)
    if options.keep_inputs or options.lora is not None:
        raise RefusedError("under DeepSpeed, keep_inputs and lora are not supported")
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(contextlib.closing(Ranks(options.process_group)))
        terms = terms_of(options, ranks)
        with ranks.together():
            check_engine(engine, terms.rounding)
            claim(engine, stack)
            setup = DeepSpeedSetup(engine, terms, first_rank=ranks.rank == 0)
            setup.pieces()
            check_masters_match(setup.parts())
        return DeepSpeedBridge(engine, setup, options, terms, ranks, stack)
