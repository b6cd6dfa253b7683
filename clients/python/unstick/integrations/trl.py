"""TRL's GRPOTrainer: `unstick.integrations.trl.attach(trainer)`, before `trainer.train()`."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from transformers import TrainerCallback

from unstick import trainer as unstick_trainer
from unstick.errors import RefusedError, UnstickError
from unstick.integrations._trl_mismatch import MismatchReporter
from unstick.trainer import Bridge, Keywords
from unstick.trainer.options import options_of
from unstick.trainer.refusals import check_no_adapters
from unstick.trainer.whole_tensors import as_saved

if TYPE_CHECKING:
    from trl import GRPOTrainer
    from typing_extensions import Unpack

_FEEDER = "trl-vllm"

Weights = Iterator[tuple[str, torch.Tensor]]


def _check(trainer: "GRPOTrainer", mode: str | None) -> None:
    if problem := _problem_with(trainer, mode):
        raise RefusedError(f"this trainer cannot be served: {problem}")


def _colocated_dtype(trainer: "GRPOTrainer") -> object:
    if not trainer.use_vllm or trainer.vllm_generation.mode != "colocate":
        return None
    return trainer.vllm_generation.llm.llm_engine.model_config.dtype


def _problem_with(trainer: "GRPOTrainer", mode: str | None) -> str | None:
    """With no mode, the run's is not known yet."""
    fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed keeps masters of its own: use FSDP or DDP"
    if trainer.args.fp16 and mode not in ("fp16", None):
        return 'fp16=True would cast the served bf16 weights again: use bf16=True, or mode="fp16"'
    if trainer.args.bf16 and mode == "fp16":
        return "bf16=True would cast the served fp16 weights again: use fp16=True"
    if mode == "fp16" and (dtype := _colocated_dtype(trainer)) not in (torch.float16, None):
        return (
            f"its vLLM would cast the served fp16 weights to {dtype}: set the dtype in the "
            "checkpoint's config.json to float16, or use a server with --dtype float16"
        )
    if getattr(trainer, "use_transformers_continuous_batching", False):
        return "continuous batching casts the masters to bf16 in place"
    if not trainer.use_vllm and fsdp is not None and fsdp.fsdp_version == 1:
        return "under FSDP1 it generates with the fp32 masters: use FSDP2, or vLLM"
    if trainer.use_vllm and not hasattr(trainer.vllm_generation, "_iter_named_params"):
        return "this release of TRL sends weights to vLLM in another way than 1.20 does"
    return None


class UnstickCallback(TrainerCallback):  # type: ignore[misc]
    """Attaches when training begins, which is after the model is wrapped and resumed."""

    def __init__(self, trainer: "GRPOTrainer", keywords: Keywords) -> None:
        self._trainer, self._keywords = trainer, keywords
        self._bridge: Bridge | None = None
        self._mismatch = MismatchReporter(trainer)

    @property
    def bridge(self) -> Bridge:
        """It stays attached after training, so that evaluation sees the same weights."""
        if self._bridge is None:
            raise UnstickError("there is no bridge until training has begun")
        return self._bridge

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer = self._trainer
        if self._bridge is not None:
            self._bridge.close()
        keywords: Keywords = {"files": trainer.processing_class, **self._keywords}
        self._bridge = unstick_trainer.attach(trainer.model_wrapped, trainer.optimizer, **keywords)
        try:
            _check(trainer, self._bridge.mode)  # The run's, if none was given.
        except RefusedError:
            self._bridge.close()
            raise
        self._mismatch.bridge = self._bridge
        if trainer.use_vllm:
            self._feed(trainer.vllm_generation)
            # An evaluation before training has sent it the masters.
            trainer._last_loaded_step = -1
        elif self._keywords.get("publish_every", 1) is not None:
            self._bridge.publish()

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        self._mismatch.send()

    def record_with_saves(self) -> None:
        """Checkpoints are saved through the same method."""
        trainer, save_model = self._trainer, self._trainer.save_model

        @functools.wraps(save_model)
        def save_and_record(output_dir: str | None = None, *args: object, **kwargs: object) -> None:
            save_model(output_dir, *args, **kwargs)
            if self._bridge is not None and not self._bridge.closed:
                self._bridge.record_rounding(output_dir or trainer.args.output_dir)

        trainer.save_model = save_and_record

    def _feed(self, generation: Any) -> None:  # noqa: ANN401
        """TRL still carries the weights to vLLM, but takes them from the sidecar."""
        bridge, device, layout = self.bridge, self._trainer.accelerator.device, self.bridge.layout

        valueless = (
            (e, torch.empty(e.shape, dtype=e.dtype, device="meta")) for e in bridge.entries
        )
        tensors = dict(as_saved(valueless, layout))
        # What a server is told to expect. TRL would make it from a pass over all the weights.
        generation._weight_metadata = [
            (name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
            for name, tensor in tensors.items()
        ]
        # Not generators: a refusal must come before the server starts to wait for weights.
        if generation.mode == "server":
            generation._iter_named_params = lambda: as_saved(
                bridge.whole_tensors(_FEEDER, device, only_first=True), layout
            )
        else:
            reloading = _reloader(generation.llm, tensors)
            generation._iter_named_params = lambda: reloading(
                as_saved(bridge.beside_engine(_FEEDER, device), layout)
            )


def _reloader(llm: Any, tensors: Mapping[str, torch.Tensor]) -> Callable[[Weights], Weights]:  # noqa: ANN401
    """TRL calls only the model's loader. Experts and latent attention need what vLLM does after."""
    from unstick.engines.vllm import rank

    worker = llm.llm_engine.model_executor.driver_worker.worker
    rank.check_reloadable(worker, tensors)

    def reloading(weights: Weights) -> Weights:
        with rank.reloading(worker):
            yield from weights

    return reloading


def attach(trainer: "GRPOTrainer", **keywords: "Unpack[Keywords]") -> UnstickCallback:
    """Makes `trainer` generate and train with the served weights.

    It takes the options of `unstick.attach`. With vLLM, the steps that TRL syncs become versions.
    The mismatch between rollouts and training is reported as it goes.
    """
    options_of(keywords)
    if not hasattr(trainer, "use_vllm"):
        raise RefusedError(f"expected a GRPOTrainer, not a {type(trainer).__name__}")
    check_no_adapters(trainer.model)
    _check(trainer, keywords.get("mode"))
    if trainer.use_vllm:
        keywords.setdefault("publish_every", None)
    callback = UnstickCallback(trainer, keywords)
    trainer.add_callback(callback)
    callback.record_with_saves()
    return callback
