"""`observe`: the figures and alarms of a run that Unstick does not touch."""

import contextlib
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Literal

import torch
from torch import nn
from torch.distributed import ProcessGroup
from torch.optim import Optimizer

from unstick.credentials import Credentials
from unstick.errors import RefusedError, UnstickWarning
from unstick.records import Version
from unstick.trainer import optimizers, refusals
from unstick.trainer.background import in_background
from unstick.trainer.lora import adapter, merged
from unstick.trainer.lora.peft_model import Lora, lora_in
from unstick.trainer.model import ModelSetup, Treatment
from unstick.trainer.monitor import Monitor
from unstick.trainer.options import LoraForm, Options, check_count
from unstick.trainer.pieces import Piece, matches
from unstick.trainer.ranks import Ranks
from unstick.trainer.reporting import Reporting
from unstick.trainer.sample import Sample
from unstick.trainer.sample_run import Outcome, SampleRun
from unstick.trainer.setups import claim, setup_for
from unstick.trainer.steps import Steps


def _is_cast(piece: Piece, lora: Lora | None, keep: Sequence[str]) -> bool:
    is_served = adapter.is_served if lora and lora.form == "adapter" else merged.is_served
    return (
        piece.master.is_floating_point()
        and (lora is None or is_served(piece.name))
        and not matches(piece.names, keep)
    )


class Watcher(Reporting):
    """What `observe` returns."""

    _KIND = "watcher"

    def __init__(
        self,
        setup: ModelSetup,
        lora: Lora | None,
        held_by: list[Optimizer],
        step: Callable[[], int] | None,
        options: Options,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._setup, self._given, self._run = setup, step, options.run
        pieces, keep = setup.parameter_pieces(), options.keep or ()
        self._sample = Sample([p if _is_cast(p, lora, keep) else None for p in pieces], ranks)
        if not self._sample.indices:
            raise RefusedError("keep matches every parameter, so there is no cast to observe")
        self._merge = None
        if lora is not None and lora.form == "merged":
            self._merge = merged.Factors(lora, pieces, ranks), lora.trained
        self._outlet = SampleRun(options, ranks, stack)
        self._monitor = Monitor(self._outlet.address, options.run, options.credentials)
        stack.callback(self._monitor.close)

        self._count = optimizers.own_step(held_by) or 0
        self._outcome = Outcome(None)
        self._version: Version | None = None
        self._pending = self._last_pass = self._send()
        stack.callback(self._settle)
        self._steps = Steps(held_by, lambda: self._count)
        self._steps.watch(stack, before=setup.passes.reset, after=self._after_step)
        setup.passes.on_begin = self._before_forward
        setup.passes.watch(setup.model, (), stack, inputs_as=None)
        if problem := self._pending.result().problem:
            raise RefusedError(f"cannot observe into run {options.run!r}: {problem}")
        self._stack = stack.pop_all()

    @property
    def address(self) -> str:
        """Where the command line finds the figures."""
        return self._outlet.address

    @property
    def run(self) -> str:
        return self._run

    @property
    def version(self) -> Version | None:
        self._settle()
        return self._version

    @property
    def forward_version(self) -> Version | None:
        return self._settle().version

    def close(self) -> None:
        self._closed = True
        self._stack.close()

    def _version_of_last_pass(self) -> Version | None:
        self._settle()
        return self._last_pass.result().version

    def _last_version(self) -> Version | None:
        return self._version

    def _in_outage(self) -> bool:
        return self._outlet.out_of_reach or bool(self._outcome.problem)

    def _before_forward(self) -> None:
        if torch.is_grad_enabled():
            self._steps.note_training_pass(may_skip=False)
        self._last_pass = self._pending

    def _after_step(self) -> None:
        self._count += 1
        self._settle()
        self._pending = self._send()

    def _send(self) -> Future[Outcome]:
        sample = self._sample
        step = self._count if self._given is None else check_count("step()", self._given())
        values = sample.take([master.local for master in self._setup.masters()])
        updates = {}
        if self._merge is not None:
            factors, trained = self._merge
            found = factors.updates(self._setup.parameter_pieces(), trained).items()
            updates = {n: u.at(sample.indices[n]).cpu() for n, u in found if n in sample.indices}

        def publish() -> Outcome:
            sample.complete(values)
            named = sample.by_name(values)
            for name, update in updates.items():
                named[name].add_(update)
            return self._outlet.publish(named, step)

        return in_background(publish)

    def _settle(self) -> Outcome:
        before, self._outcome = self._outcome, self._pending.result()
        if self._outcome is not before and self._outcome.version is not None:
            self._version = self._outcome.version
            self._monitor.wake()
        elif self._outcome.problem and self._version and not before.problem:
            message = f"training goes on unobserved for now: {self._outcome.problem}"
            warnings.warn(message, UnstickWarning, stacklevel=2)
        return self._outcome


def observe(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer],
    *,
    step: Callable[[], int] | None = None,
    address: str | None = None,
    run: str = "observed",
    mode: Literal["nearest", "fp16"] = "nearest",
    keep: Sequence[str] = (),
    lora: LoraForm | None = None,
    afresh: bool = False,
    listen: str | None = None,
    http: str | None = None,
    insecure: bool = False,
    credentials: Credentials | None = None,
    process_group: ProcessGroup | None = None,
) -> Watcher:
    """Collective. Reports what the usual cast loses of each step, and changes no bit of training.

    Call it once the model is wrapped and any checkpoint is loaded. Only a sample of the masters
    moves, so `run` has figures and alarms, but no model that an engine could load.

    Args:
        mode: The cast that the engines' weights get: "nearest" for bf16, or "fp16".
        keep: Glob patterns of the tensors that engines get in float32.
        lora: For a PEFT model, whether engines get the "adapter", or the weights "merged".

    The other arguments are those of `attach`.
    """
    if mode not in ("nearest", "fp16"):
        raise RefusedError(f'observe looks at the cast "nearest" or "fp16", not at {mode!r}')
    options = Options(
        address=address,
        run=run,
        mode=mode,
        keep=keep,
        lora=lora,
        afresh=afresh,
        listen=listen,
        http=http,
        insecure=insecure,
        credentials=credentials,
    )
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(contextlib.closing(Ranks(process_group)))
        with ranks.together():
            refusals.check_model(model)
            found, held_by = lora_in(model, lora), optimizers.unwrapped(optimizer)
            claim(model, stack)
            treatment = Treatment() if found is None else found.treatment
            setup = setup_for(model, None, (), treatment, first_rank=False)
            stack.callback(setup.remove)
            setup.install()
        return Watcher(setup, found, held_by, step, options, ranks, stack)
