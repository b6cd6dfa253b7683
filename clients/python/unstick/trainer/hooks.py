"""`attach`: a Bridge that a model's forward passes and its optimizer's steps drive."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from unstick.errors import RefusedError, UnstickWarning
from unstick.trainer import optimizers, refusals
from unstick.trainer.bridge import Bridge
from unstick.trainer.in_place import MastersInPlace
from unstick.trainer.joining import Terms, terms_of
from unstick.trainer.lora.adapter import AdapterSetup
from unstick.trainer.lora.merged import MergedSetup
from unstick.trainer.lora.peft_model import lora_in
from unstick.trainer.model import ModelSetup, Treatment
from unstick.trainer.options import Keywords, Options, options_of
from unstick.trainer.pieces import Piece, Setup
from unstick.trainer.plain import Plain
from unstick.trainer.progress import Duty, Moment
from unstick.trainer.ranks import Ranks
from unstick.trainer.reference import compute_as_at_step_zero
from unstick.trainer.setups import claim, setup_for
from unstick.trainer.steps import Steps

if TYPE_CHECKING:
    from typing_extensions import Unpack

_DRIFT = (
    "a buffer was changed after the step had been published, so engines compute with its old "
    "value: change it before optimizer.step(), or call publish() or wait_for_engines() afterwards"
)


class ModelBridge(Bridge):
    """What `attach` returns."""

    def __init__(
        self,
        setup: ModelSetup,
        served: Setup,
        described: nn.Module | None,
        held_by: list[Optimizer],
        step: Callable[[], int] | None,
        options: Options,
        terms: Terms,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._model, self._optimizers = setup, held_by
        self._steps = Steps(held_by, step)
        self._announced: int | None = None  # The last step that all ranks went to together.
        self._warned_of_drift = ranks.rank != 0
        super().__init__(served, described, self._steps.current, options, terms, ranks, stack)
        hooks = self._stack
        self._in_place = MastersInPlace(served.pieces() if self._channel.reads_in_place else [])
        hooks.callback(self._in_place.end)
        inputs_as = terms.rounding.dtype if isinstance(setup, Plain) else None
        setup.passes.on_begin, setup.passes.on_end = self._before_forward, self._after_forward
        setup.passes.watch(
            setup.model,
            setup.entrances(),
            hooks,
            inputs_as=inputs_as,
            kept_inputs=options.keep_inputs,
        )
        self._steps.watch(hooks, before=self._before_step, after=self._after_step)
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

    def add_reference(self, model: nn.Module) -> None:
        """Until `close`, a frozen float32 `model` computes as the attached one did at step 0.

        A KL term against it then starts at 0, and not at the gap between two precisions.
        """
        self._check_open()
        refusals.check_model(model)
        claim(model, self._stack)
        kept, inputs = self._channel.keep, self._options.keep_inputs
        compute_as_at_step_zero(model, self._rounding, kept, inputs, self._stack)

    def _moment(self) -> Moment:
        moment = super()._moment()
        if not moment.rounds_as(self._progress.forward):
            optimizers.check_holds(self._optimizers, self._model.parameters())
        return moment

    def _to_publish(self) -> Sequence[Piece]:
        return self._in_place.place(self._pieces())

    def _begin_publishing(self) -> None:
        self._announced = self._step()
        super()._begin_publishing()

    def _before_forward(self) -> None:
        # Not at attach, which may come before a checkpoint is loaded, nor for an evaluation,
        # which one rank may run alone.
        if torch.is_grad_enabled():
            self._steps.note_training_pass(may_skip=self._rounding.dtype == torch.float16)
            if (step := self._step()) != self._announced:
                self._announced = step
                self._advance(resumed=True)
        self._refresh()
        progress, last = self._progress, self._last_pass
        # What a forward pass changes by itself, such as a running mean, cannot be published sooner.
        if progress.has_drifted and progress.duty is Duty.NONE and not self._warned_of_drift:
            self._warned_of_drift = last is None or last.version != progress.version
            if self._warned_of_drift:
                warnings.warn(_DRIFT, UnstickWarning, stacklevel=2)
        self._last_pass = progress
        self._setup.begin_pass()

    def _after_forward(self) -> None:
        if (moment := self._progress.forward) is not None:
            self._setup.end_pass(moment.step)

    def _before_step(self) -> None:
        self._model.passes.reset()
        self._settle()

    def _after_step(self) -> None:
        self._announced = self._step()
        self._advance()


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
        format, quantize, exponents: As for Publisher. In fp8 the model computes in bfloat16, with
            the very values that the engines hold.
        files, layout: As for Publisher. Default: a transformers model's own, to which a tokenizer
            or processor in `files` is added.
        keep_inputs: Glob patterns of the arguments of `forward` that stay float32. Without FSDP
            the others are cast to the served dtype. With it, its own policy decides.
        lora: For a PEFT model. With "adapter", the default, only the adapter is a version. With
            "merged", the base plus the adapter is rounded and served as a whole model.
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
            lora = lora_in(model, options.lora)
            held_by = optimizers.unwrapped(optimizer)
            claim(model, stack)

        terms = terms_of(options, ranks)
        if lora is not None and lora.form == "adapter" and terms.rounding.format == "fp8":
            raise RefusedError('engines take no adapter in fp8: use lora="merged"')
        with ranks.together():
            treatment = Treatment() if lora is None else lora.treatment
            setup = setup_for(
                model, terms.rounding, terms.keep, treatment, first_rank=ranks.rank == 0
            )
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
        served: Setup = setup
        described: nn.Module | None = model
        if lora is not None and lora.form == "merged":
            served = MergedSetup(setup, lora, terms.rounding, ranks, stack)
            described = lora.model.get_base_model()
        elif lora is not None:
            with ranks.together():
                served = adapter = AdapterSetup(setup, lora, terms.rounding)
            options, described = adapter.described(options, ranks), None
        return ModelBridge(setup, served, described, held_by, step, options, terms, ranks, stack)
