"""Ties a vLLM worker to its one Unstick worker, which the method and the backend share."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from vllm.config import VllmConfig, set_current_vllm_config

from unstick.engines.groups import Item
from unstick.engines.rehearsal import rehearse
from unstick.engines.vllm.engine import VllmEngine
from unstick.engines.vllm.sleeping import state
from unstick.engines.worker import Worker
from unstick.layout import Box, SavedTensor


def obey(host: Any, order: str) -> dict[str, object]:  # noqa: ANN401
    """`host` is vLLM's worker."""
    worker = worker_of(host.get_model(), host.vllm_config, host.device)
    engine = cast("VllmEngine", worker.engine)
    engine.lora_manager = getattr(host.model_runner, "lora_manager", None)
    # A draft model may keep products of the weights.
    worker.after_load = getattr(host.model_runner, "on_target_weights_replaced", lambda: None)
    worker.room_to_load = lambda: _room_to_load(host)
    try:
        with set_current_vllm_config(host.vllm_config):
            return worker.obey(order)
    finally:
        worker.room_to_load = contextlib.nullcontext  # The backend's session has made room itself.


def check_reloadable(host: Any, tensors: Mapping[str, torch.Tensor]) -> None:  # noqa: ANN401
    """Raises if `reloading` would lose or spoil tensors like these."""
    engine = VllmEngine(host.get_model(), host.vllm_config, host.device)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    items = [
        Item(SavedTensor.unchanged(name, shape), tensors[name].dtype, (name,), (Box.whole(shape),))
        for name, shape in shapes.items()
    ]
    with set_current_vllm_config(host.vllm_config), torch.no_grad():
        plan = rehearse(engine, items, None, shapes, 1 << 30)
    if plan.kept:  # Such as a vision tower that is not trained.
        engine.check_can_keep(plan.kept)


@contextlib.contextmanager
def reloading(host: Any) -> Iterator[None]:  # noqa: ANN401
    """Around somebody else's calls of the model's loader, which must bring all its weights."""
    engine = VllmEngine(host.get_model(), host.vllm_config, host.device)
    with set_current_vllm_config(host.vllm_config), _room_to_load(host):
        engine.begin()
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                engine.abandon()
            raise
        engine.finish()


def _room_to_load(host: Any) -> contextlib.AbstractContextManager[object]:  # noqa: ANN401
    """An extensible KV cache takes all spare memory, and caps PyTorch's, until it is asked."""
    if (cache := getattr(host.model_runner, "extensible_kv_cache", None)) is None:
        return contextlib.nullcontext()
    from vllm.v1.worker.extensible_kv_cache import kv_cache_lent_for_weight_update as lent

    loan: contextlib.AbstractContextManager[object] = lent(
        cache, host.get_model(), reclaimable=host._kv_cache_reclaimable, fail_if_short=False
    )
    return loan


def worker_of(model: torch.nn.Module, config: VllmConfig, device: torch.device) -> Worker:
    """It knows of every sleep up to now."""
    if "unstick_worker" not in vars(model):
        vars(model)["unstick_worker"] = Worker(VllmEngine(model, config, device))
    worker: Worker = vars(model)["unstick_worker"]
    worker.asleep = state.asleep
    if state.discarded:
        worker.forget()
        state.discarded = False
    return worker
