"""TRL's trainers: `unstick.integrations.trl.attach(trainer)`, before `trainer.train()`."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch

from unstick.errors import RefusedError
from unstick.integrations._trainer import AttachCallback
from unstick.integrations._trl_adapter import drive_server
from unstick.integrations._trl_async import AsyncCallback
from unstick.trainer import Bridge, Keywords
from unstick.trainer.options import options_of
from unstick.trainer.whole_tensors import as_saved

if TYPE_CHECKING:
    from transformers import Trainer
    from typing_extensions import Unpack

_FEEDER = "trl-vllm"

Weights = Iterator[tuple[str, torch.Tensor]]


def merges_by_itself(trainer: "Trainer") -> bool:
    """Whether TRL's sync would send an adapter merged into its base."""
    return bool(getattr(trainer, "use_vllm", False) and getattr(trainer.model, "peft_config", None))


def _colocated_dtype(trainer: "Trainer") -> object:
    if not trainer.use_vllm or trainer.vllm_generation.mode != "colocate":
        return None
    return trainer.vllm_generation.llm.llm_engine.model_config.dtype


class UnstickCallback(AttachCallback):
    """For the trainers that generate, such as GRPO's and RLOO's."""

    def __init__(self, trainer: "Trainer", keywords: Keywords) -> None:
        super().__init__(trainer, keywords)
        if trainer.use_vllm:
            # TRL's sender keeps the function that it finds at its first sync, which may be
            # that of an evaluation before training.
            generation = trainer.vllm_generation
            if getattr(generation, "_weight_transfer_engine", None) is not None:
                raise RefusedError(
                    "TRL has already sent its masters to vLLM, and would go on doing so: "
                    "attach before the first evaluation or training"
                )
            self._weights: Callable[[], Weights] = generation._iter_named_params
            generation._iter_named_params = lambda: self._weights()

    def _problem(self, mode: str | None) -> str | None:
        trainer = self._trainer
        fsdp = getattr(trainer.accelerator.state, "fsdp_plugin", None)
        if problem := super()._problem(mode):
            return problem
        generation = getattr(trainer, "vllm_generation", None)
        if trainer.use_vllm and not hasattr(generation, "_iter_named_params"):
            return "it sends weights to vLLM in another way than TRL 1.20's GRPOTrainer does"
        if self._keywords.get("lora") == "adapter" and _colocated_dtype(trainer) is not None:
            return 'TRL sends its own vLLM whole weights: use lora="merged", or a vLLM server'
        if mode == "fp16" and (dtype := _colocated_dtype(trainer)) not in (torch.float16, None):
            return (
                f"its vLLM would cast the served fp16 weights to {dtype}: set the dtype in the "
                "checkpoint's config.json to float16, or use a server with --dtype float16"
            )
        if getattr(trainer, "use_transformers_continuous_batching", False):
            return "continuous batching casts the masters to bf16 in place"
        if not trainer.use_vllm and fsdp is not None and fsdp.fsdp_version == 1:
            return "under FSDP1 it generates with the fp32 masters: use FSDP2, or vLLM"
        return None

    def _defaults(self) -> Keywords:
        if not self._trainer.use_vllm:
            return super()._defaults()
        return {**super()._defaults(), "publish_every": None}

    def _start(self, bridge: Bridge) -> None:
        if not self._trainer.use_vllm:
            super()._start(bridge)
            return
        options, generation = options_of(self._keywords), self._trainer.vllm_generation
        if bridge.format == "fp8" and generation.mode == "colocate":
            raise RefusedError(
                "TRL starts its own vLLM from the trainer's checkpoint, which cannot take the "
                "format fp8: use a vLLM server that was started from an fp8 folder"
            )
        if options.lora == "merged" and getattr(generation, "lora_sync", False):
            raise RefusedError(
                "its vLLM server takes adapters, so TRL would send it the masters' adapter: "
                'use lora="adapter", or start the server without --enable-lora'
            )
        if options.lora == "adapter" or bridge.format == "fp8":
            drive_server(
                generation, bridge, options.credentials, as_adapter=options.lora == "adapter"
            )
        else:
            self._feed(generation)
        # An evaluation before training has sent it the masters.
        self._trainer._last_loaded_step = -1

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
            self._weights = lambda: as_saved(
                bridge.whole_tensors(_FEEDER, device, only_first=True), layout
            )
        else:
            reloading = _reloader(generation.llm, tensors)
            self._weights = lambda: reloading(
                as_saved(bridge.beside_engine(_FEEDER, device), layout)
            )


def _reloader(llm: Any, tensors: Mapping[str, torch.Tensor]) -> Callable[[Weights], Weights]:  # noqa: ANN401
    """Experts and latent attention need more than TRL's call of the model's loader."""
    from unstick.engines.vllm import rank

    worker = llm.llm_engine.model_executor.driver_worker.worker
    if getattr(worker.vllm_config, "weight_transfer_config", None) is not None:
        raise RefusedError(
            "TRL sends its own vLLM weights by a transfer engine, which Unstick has not met: "
            "install a vLLM that this TRL lists, such as 0.35, or use a vLLM server"
        )
    rank.check_reloadable(worker, tensors)
    reload = worker.model_runner.reload_weights

    def load(weights_iterator: Weights | None = None, **options: object) -> None:
        """TRL 1.21 calls vLLM's own reload, which on the CPU leaves experts as they were."""
        if weights_iterator is None:
            reload(**options)
        else:
            worker.get_model().load_weights(weights_iterator)

    worker.model_runner.reload_weights = load

    def reloading(weights: Weights) -> Weights:
        with rank.reloading(worker):
            yield from weights

    return reloading


def attach(trainer: "Trainer", **keywords: "Unpack[Keywords]") -> AttachCallback:
    """Makes `trainer` generate and train with the served weights.

    It takes the options of `unstick.attach`. With vLLM, the steps that TRL syncs become versions.
    The mismatch between rollouts and training is reported as it goes.
    """
    if merges_by_itself(trainer) and keywords.get("lora") is None:
        as_adapter = getattr(trainer.vllm_generation, "lora_sync", False)  # As TRL would.
        keywords["lora"] = "adapter" if as_adapter else "merged"
    kind = UnstickCallback if hasattr(trainer, "use_vllm") else AttachCallback
    callback = (AsyncCallback if hasattr(trainer, "weight_transfer") else kind)(trainer, keywords)
    trainer.add_callback(callback)
    return callback
