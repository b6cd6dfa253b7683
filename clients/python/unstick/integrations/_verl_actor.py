"""What verl's training engines do once they are attached, under FSDP and under Megatron alike."""

import contextlib
import json
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name, get_vendor
from verl.workers.engine import BaseEngine, EngineRegistry

from unstick.errors import RefusedError
from unstick.integrations._logs import figures_for_log
from unstick.integrations._verl_mismatch import Batch, MismatchReporter
from unstick.records import Version
from unstick.trainer import Bridge, Keywords, whole_tensors

FEEDER = "verl-rollout"

Weights = Iterator[tuple[str, torch.Tensor]]
Naming = Callable[[whole_tensors.Stream], Weights]
"""To the names and layout that rollout engines load. It travels to their workers."""

# verl builds the checkpoint engine apart from the actor's engine, but in the same process.
actors: "weakref.WeakSet[Actor]" = weakref.WeakSet()


def keywords() -> Keywords:
    text = os.environ.get("UNSTICK_OPTIONS") or "{}"
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise RefusedError(f"UNSTICK_OPTIONS must be a JSON object, not {text!r}")
    return cast(Keywords, {"publish_every": None} | given)


def device() -> torch.device:
    return torch.device(get_device_id())


def register(engine: type, *strategies: str) -> None:
    # verl takes an engine registered for the device's vendor ahead of its own.
    EngineRegistry.register("language_model", list(strategies), get_device_name(), get_vendor())(
        engine
    )


@dataclass(frozen=True)
class Offer:
    """All that a rollout worker needs in order to fetch a version."""

    address: str
    insecure: bool
    run: str
    version: int
    entries: list[whole_tensors.Entry]
    naming: Naming


class Actor(BaseEngine):  # type: ignore[misc]
    """It goes ahead of one of verl's engines, and leaves one that does not train as it is."""

    def initialize(self) -> None:
        if self.engine_config.forward_only:
            super().initialize()
            return
        if self._qat_enabled:
            raise RefusedError("quantization-aware training rounds the weights in its own way")
        self._check_lora()
        super().initialize()
        self.unstick, self._naming = self._attach()
        if self.unstick.format == "fp8":
            self.unstick.close()
            raise RefusedError(
                "verl's sync carries no scales, so it cannot take the format fp8: its rollouts "
                "would cast the weights unscaled, or quantize them again"
            )
        self._mismatch = MismatchReporter(self.unstick)
        self._offered: Version | None = None
        actors.add(self)

    def _check_lora(self) -> None:
        raise NotImplementedError

    def _attach(self) -> tuple[Bridge, Naming]:
        raise NotImplementedError

    def _publishing(self) -> contextlib.AbstractContextManager[None]:
        """The masters can be read meanwhile."""
        raise NotImplementedError

    def _before_pass(self, data: Batch, *, training: bool, reports: bool) -> None:
        pass

    def _before_sync(self) -> None:
        pass

    def train_batch(self, data: Batch, loss_function: Callable[..., object]) -> dict[str, Any]:
        output: dict[str, Any] = super().train_batch(data, loss_function)
        is_last = tensordict_utils.get(data, "update_lr_scheduler", True)
        if is_last and self.is_mp_src_rank_with_outputs() and self.get_data_parallel_rank() == 0:
            # verl joins the ranks' lists, which have a value for each micro-batch.
            figures = figures_for_log(self.unstick)
            output["metrics"] |= {name: [value] for name, value in figures.items()}
        return output

    def forward_backward_batch(
        self, data: Batch, loss_function: Callable[..., object] | None, forward_only: bool = False
    ) -> dict[str, Any]:
        reports = False
        if self in actors:
            training = not forward_only
            reports = self.is_mp_src_rank_with_outputs() and self._mismatch.wants(
                data, training=training
            )
            self._before_pass(data, training=training, reports=reports)
        output: dict[str, Any] = super().forward_backward_batch(data, loss_function, forward_only)
        if reports and (log_probs := output["model_output"].get("log_probs")) is not None:
            self._mismatch.report(data, log_probs)
        return output

    def get_per_tensor_param(self, *args: object, **kwargs: object) -> tuple[Weights, None]:
        """For the colocated sync and verl's own back ends. Nothing happens until it is read."""
        if self not in actors:
            return cast(tuple[Weights, None], super().get_per_tensor_param(*args, **kwargs))
        self._before_sync()
        # The worker's `update_weights` gives the sync's label to the rollout, but not to us.
        label = sys._getframe(1).f_locals.get("global_steps")
        self._mismatch.note_sync(label, self._offered)
        self._offered = None
        return self._served(label), None

    def _served(self, label: int | None) -> Weights:
        with self._publishing():  # To the end, since an outage has the ranks send their own shards.
            stream = self.unstick.beside_engine(FEEDER, device())
            self._mismatch.note_sync(label, self.unstick.forward_version)
            yield from self._naming(stream)

    def get_per_tensor_param_shard(self, **_: object) -> None:
        raise RefusedError(
            "this checkpoint engine would send the masters, not the served weights: "
            "use the back end `unstick`, `naive` or `nccl`"
        )

    def offer(self) -> Offer:
        """Collective. Rollouts cannot go on without a sidecar, so it waits out an outage."""
        self._before_sync()
        bridge = self.unstick
        with self._publishing():
            version = bridge.publish() or bridge.wait_for_engines(0, ahead=sys.maxsize)
        self._offered = version
        insecure = bool(keywords().get("insecure"))
        return Offer(
            bridge.address, insecure, bridge.run, int(version), bridge.entries, self._naming
        )
