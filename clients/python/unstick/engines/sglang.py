"""The plug-in for SGLang. Start it with `--custom-weight-loader unstick.engines.sglang.load`.

SGLang calls a loader only inside an update, which waits for running requests, and ignores what
it returns. So the package's entry point also hooks three methods, through SGLang's own registry.
"""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from unstick.engines.adapter import AdapterSlot
from unstick.engines.worker import Engine, Worker

if TYPE_CHECKING:
    from sglang.srt.managers.io_struct import GetWeightsByNameReqInput as Request
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager as Updates,
    )

_ORDER_PREFIX = "unstick:"
_SCHEDULER = "sglang.srt.managers.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
_RUNNER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"


class _Sglang(Engine):
    """One rank's model. `updates` is the part of its scheduler that handles weights."""

    def __init__(self, updates: "Updates") -> None:
        from sglang.srt.runtime_context import get_parallel

        self.updates = updates
        self.updater = updates.tp_worker.model_runner.weight_updater
        self.finished = False
        model, place = self.updater.get_model(), get_parallel()
        super().__init__(
            model,
            next(model.parameters()).device,
            rank=place.tp_size * place.pp_rank + place.tp_rank,
            world_size=place.tp_size * place.pp_size,
        )

    def load_weights(self, weights: list[tuple[str, torch.Tensor]]) -> None:
        for _, tensor in weights:
            # The mark by which SGLang's loaders know not to copy on other threads.
            tensor._sglang_runai_streamer_tensor = True  # type: ignore[attr-defined]
        super().load_weights(weights)

    def finish(self) -> None:
        """Repacks and quantizes now, and not when the update ends, for the read-back to see it."""
        error = self.updater.end_weight_update(run_post_load=False)
        self.finished = True
        if error:
            raise RuntimeError(error)

    def make_slot(self, name: str, source: str) -> AdapterSlot:
        from unstick.engines.sglang_adapter import SglangSlot

        return SglangSlot(self, name, source, self.updates.tp_worker.model_runner.lora_manager)

    def is_released(self) -> bool:
        saves_memory = self.updates.memory_saver_adapter.enabled
        return bool(saves_memory) and "weights" in self.updates.offload_tags


class _Rank:
    def __init__(self, updates: "Updates") -> None:
        self.engine = _Sglang(updates)
        self.worker = Worker(self.engine)
        self.load_error = ""

    def obey(self, order: str) -> str:
        """Returns what went wrong, if anything."""
        self.worker.asleep = self.engine.is_released()
        return str(self.worker.obey(order)["error"])


_rank: _Rank | None = None


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_SCHEDULER}.get_weights_by_name", _answer, HookType.AROUND)
    HookRegistry.register(f"{_SCHEDULER}.release_memory_occupation", _released, HookType.AFTER)
    HookRegistry.register(f"{_RUNNER}.end_weight_update", _end_update, HookType.AROUND)


def load(model: torch.nn.Module, named_tensors: list[tuple[str, torch.Tensor]]) -> None:
    """The custom weight loader. The name of its one tensor is the coordinator's order."""
    if _rank is None or model is not _rank.engine.model or len(named_tensors) != 1:
        # An exception would end the server.
        logging.getLogger(__name__).error("Nothing was loaded: only Unstick can call its loader.")
        return
    _rank.load_error = _rank.obey(named_tensors[0][0])


def _end_update(
    original: Callable[..., str | None], updater: object, **options: object
) -> str | None:
    """Returns a failed load's error, and keeps weights from being repacked twice."""
    if _rank is None or updater is not _rank.engine.updater:
        return original(updater, **options)
    finished, _rank.engine.finished = _rank.engine.finished, False
    failure, _rank.load_error = _rank.load_error, ""
    error = None if finished else original(updater, **options)
    return failure or error


def _answer(original: Callable[..., object], updates: "Updates", request: "Request") -> object:
    """Takes all orders but the load of a whole model, between two batches. One may be empty."""
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.managers.io_struct import GetWeightsByNameReqOutput

    global _rank
    if not request.name.startswith(_ORDER_PREFIX):
        return original(updates, request)
    _rank = _rank or _Rank(updates)
    order = request.name.removeprefix(_ORDER_PREFIX)
    errors = control_request_all_gather_object(_rank.obey(order) if order else "")
    text = "; ".join(dict.fromkeys(filter(None, errors)))
    return GetWeightsByNameReqOutput(parameter=[float(byte) for byte in text.encode()])


def _released(*reply_and_arguments: object) -> None:
    """The memory that comes back may hold some of the old bits, and pass a spot check."""
    if _rank is not None and _rank.engine.is_released():
        _rank.worker.forget()
