"""The callbacks by which a transformers Trainer is attached or observed."""

import functools
import inspect
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from unstick import trainer as unstick_trainer
from unstick.errors import RefusedError, UnstickError
from unstick.integrations._logs import figures_for_log
from unstick.integrations._trl_mismatch import MismatchReporter
from unstick.trainer import Bridge, Keywords, Watcher, optimizers
from unstick.trainer.lora.peft_model import lora_in
from unstick.trainer.options import options_of
from unstick.trainer.reporting import Reporting


def _check_trainer(trainer: object) -> None:
    if not isinstance(trainer, Trainer):
        raise RefusedError(f"expected a transformers Trainer, not a {type(trainer).__name__}")
    if any(isinstance(one, _ReportingCallback) for one in trainer.callback_handler.callbacks):
        raise RefusedError("this trainer is attached already, or observed")


class _ReportingCallback(TrainerCallback):  # type: ignore[misc]
    """It begins with training, which is after the model is wrapped and resumed."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._mismatch = trainer, MismatchReporter.of(trainer)
        self._source: Reporting | None = None
        self._stepping = False
        self._stepped_to = 0  # The trainer counts a step only some time after taking it.
        self._ended_at: int | None = None
        self._log_figures()

    def on_train_begin(self, *_: object, **__: object) -> None:
        if self._source is not None:
            self._source.close()
        self._stepped_to, self._ended_at = 0, None
        self._source = self._begin()
        if self._mismatch is not None:
            self._mismatch.bridge = self._source

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self._stepping = True
        if self._mismatch is not None:
            self._mismatch.send()

    def on_optimizer_step(self, *_: object, **__: object) -> None:
        self._stepping = False

    def _begin(self) -> Reporting:
        raise NotImplementedError

    def _follow_steps(self) -> None:
        """Before the hooks that ask for `_step`."""

        def count(*_: object) -> None:
            if self._stepping:
                self._stepped_to = self._trainer.state.global_step + 1

        for optimizer in optimizers.unwrapped(self._trainer.optimizer):
            optimizer.register_step_post_hook(count)

    def _step(self) -> int:
        if self._ended_at is not None:
            return self._ended_at
        return max(int(self._trainer.state.global_step), self._stepped_to)

    def _log_figures(self) -> None:
        """Not from `on_log`, which W&B's and TensorBoard's callbacks would have had first."""
        trainer, log = self._trainer, self._trainer.log

        @functools.wraps(log)
        def log_with_figures(logs: dict[str, float], *args: object, **kwargs: object) -> None:
            if self._source is not None and "loss" in logs and trainer.is_world_process_zero():
                logs.update(figures_for_log(self._source))
            log(logs, *args, **kwargs)

        trainer.log = log_with_figures


class ObserveCallback(_ReportingCallback):
    def __init__(self, trainer: Trainer, keywords: dict[str, Any]) -> None:
        _check_trainer(trainer)
        try:
            inspect.signature(unstick_trainer.observe).bind(trainer.model, None, **keywords)
        except TypeError as error:
            raise RefusedError(f"observe {error}") from None
        if trainer.is_deepspeed_enabled:
            raise RefusedError("observe cannot see DeepSpeed's masters, but attach serves them")
        self._keywords = keywords
        super().__init__(trainer)

    @property
    def watcher(self) -> Watcher:
        if not isinstance(self._source, Watcher):
            raise UnstickError("there is no watcher until training has begun")
        return self._source

    def _begin(self) -> Watcher:
        self._follow_steps()
        trainer, keywords = self._trainer, {"step": self._step, **self._keywords}
        return unstick_trainer.observe(trainer.model_wrapped, trainer.optimizer, **keywords)


class AttachCallback(_ReportingCallback):
    def __init__(self, trainer: Trainer, keywords: Keywords) -> None:
        options = options_of(keywords)
        _check_trainer(trainer)
        self._trainer, self._keywords = trainer, keywords
        lora = lora_in(trainer.model, options.lora)
        # Where PEFT saves that adapter.
        self._subfolder = "" if lora is None or lora.trained == "default" else lora.trained
        self._check(options.mode)
        super().__init__(trainer)
        if not trainer.is_deepspeed_enabled:  # That saves the served weights, not the masters.
            self._record_with_saves()
        self._resumed_from: Path | None = None
        self._note_resumes()

    @property
    def bridge(self) -> Bridge:
        """It stays attached after training, so that evaluation sees the same weights."""
        if not isinstance(self._source, Bridge):
            raise UnstickError("there is no bridge until training has begun")
        return self._source

    def on_train_end(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        if trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is not None:
            self._ended_at = getattr(trainer.state, "best_global_step", None)
        if self._keywords.get("publish_every", 1) is not None and not self.bridge.closed:
            self.bridge.publish()

    def _problem(self, mode: str | None) -> str | None:
        """With no mode, the run's is not known yet."""
        args = self._trainer.args
        if args.fp16 and mode not in ("fp16", None):
            return (
                'fp16=True would cast the served bf16 weights again: use bf16=True, or mode="fp16"'
            )
        if args.bf16 and mode == "fp16":
            return "bf16=True would cast the served fp16 weights again: use fp16=True"
        return None

    def _check(self, mode: str | None) -> None:
        if problem := self._problem(mode):
            raise RefusedError(f"this trainer cannot be served: {problem}")

    def _defaults(self) -> Keywords:
        return {"files": self._trainer.processing_class}

    def _start(self, bridge: Bridge) -> None:
        if self._keywords.get("publish_every", 1) is not None:
            bridge.publish()

    def _begin(self) -> Bridge:
        bridge = self._attach({**self._defaults(), **self._keywords})
        try:
            self._check(bridge.mode)  # The run's, if none was given.
            checkpoint, self._resumed_from = self._resumed_from, None
            if checkpoint is not None:
                bridge.follow_record(checkpoint, if_any=True)
            self._source = bridge
            self._start(bridge)
        except BaseException:
            bridge.close()
            raise
        return bridge

    def _attach(self, keywords: Keywords) -> Bridge:
        trainer = self._trainer
        if trainer.is_deepspeed_enabled:
            from unstick.integrations import deepspeed

            return deepspeed.attach(trainer.model_wrapped, **keywords)
        self._follow_steps()
        bridge = unstick_trainer.attach(
            trainer.model_wrapped, trainer.optimizer, step=self._step, **keywords
        )
        reference = getattr(trainer, "ref_model", None)
        if reference is not None and all(p.dtype == torch.float32 for p in reference.parameters()):
            bridge.add_reference(reference)
        return bridge

    def _note_resumes(self) -> None:
        """Every kind of trainer loads its checkpoint's optimizer through this method."""
        trainer, load = self._trainer, self._trainer._load_optimizer_and_scheduler

        @functools.wraps(load)
        def note_and_load(checkpoint: str | None) -> None:
            if checkpoint is not None:
                inner = self._subfolder
                if trainer.is_deepspeed_enabled and (tag := Path(checkpoint, "latest")).is_file():
                    inner = tag.read_text().strip()
                self._resumed_from = Path(checkpoint, inner)
            load(checkpoint)

        trainer._load_optimizer_and_scheduler = note_and_load

    def _record_with_saves(self) -> None:
        """Checkpoints are saved through the same method."""
        trainer, save_model = self._trainer, self._trainer.save_model

        @functools.wraps(save_model)
        def save_and_record(output_dir: str | None = None, *args: object, **kwargs: object) -> None:
            save_model(output_dir, *args, **kwargs)
            if self._source is not None and not self._source.closed:
                self.bridge.record_rounding(
                    Path(output_dir or trainer.args.output_dir, self._subfolder)
                )

        trainer.save_model = save_and_record
