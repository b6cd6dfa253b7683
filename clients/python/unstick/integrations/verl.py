"""verl: importing this module registers an FSDP engine and the checkpoint engine `unstick`.

The options of `unstick.attach` come from UNSTICK_OPTIONS, as a JSON object.
"""

import json
import os
import sys
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, cast

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.utils import tensordict_utils
from verl.utils.device import get_device_id, get_device_name, get_torch_device, get_vendor
from verl.utils.model import convert_weight_keys
from verl.workers.engine import BaseEngine, EngineRegistry, MegatronEngine
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from unstick.credentials import Credentials
from unstick.errors import RefusedError
from unstick.integrations._logs import figures_for_log
from unstick.integrations._verl_mismatch import Batch, MismatchReporter
from unstick.integrations._verl_swaps import StepOfMasters, follow_swaps
from unstick.records import Version
from unstick.subscriber import Subscriber
from unstick.trainer import Keywords, attach, whole_tensors

_FEEDER = "verl-rollout"

Weights = Iterator[tuple[str, torch.Tensor]]

# verl builds the checkpoint engine apart from the actor's engine, but in the same process.
_actors: "weakref.WeakSet[UnstickEngine]" = weakref.WeakSet()


def _keywords() -> Keywords:
    text = os.environ.get("UNSTICK_OPTIONS") or "{}"
    try:
        given = json.loads(text)
    except ValueError:
        given = None
    if not isinstance(given, dict):
        raise RefusedError(f"UNSTICK_OPTIONS must be a JSON object, not {text!r}")
    return cast(Keywords, {"publish_every": None} | given)


def _device() -> torch.device:
    return torch.device(get_device_id())


class _Conversion(Protocol):
    def apply(self, stream: whole_tensors.Stream) -> Weights: ...


@dataclass(frozen=True)
class _Naming:
    """verl's own conversion to the names and layout that rollout engines load."""

    renamed: dict[str, str]
    model_type: str

    def apply(self, stream: whole_tensors.Stream) -> Weights:
        named = ((self.renamed[name], tensor) for entry, tensor in stream for name in entry.names)
        yield from unfuse_moe_params(named, self.model_type)


@dataclass(frozen=True)
class _Offer:
    """All that a rollout worker needs in order to fetch a version."""

    address: str
    insecure: bool
    run: str
    version: int
    entries: list[whole_tensors.Entry]
    naming: _Conversion


class UnstickEngine(FSDPEngineWithLMHead):  # type: ignore[misc]
    """verl's FSDP1 and FSDP2 engine, attached if it trains."""

    def initialize(self) -> None:
        trains = not self.engine_config.forward_only
        if trains and self._qat_enabled:
            raise RefusedError("quantization-aware training rounds the weights in its own way")
        keywords = _keywords()
        if trains and self._is_lora:
            form = keywords.setdefault("lora", "merged")
            if form != "merged" or not self.model_config.lora.get("merge"):
                raise RefusedError(
                    "under verl a LoRA is served only merged, since verl's sync of adapters would "
                    "not send the served bits: set actor_rollout_ref.model.lora.merge=true"
                )
        super().initialize()
        if not trains:
            return
        self._step = StepOfMasters(self.module, self.optimizer)
        self.bridge = attach(self.module, self.optimizer, step=self._step, **keywords)
        names = {name: name for entry in self.bridge.entries for name in entry.names}
        converted = convert_weight_keys(names, getattr(self.module, "module", self.module))
        self._naming = _Naming(
            {name: new for new, name in converted.items()}, self.model_config.hf_config.model_type
        )
        self._mismatch = MismatchReporter(self.bridge)
        self._offered: Version | None = None
        _actors.add(self)

    def train_batch(self, data: Batch, loss_function: Callable[..., object]) -> dict[str, Any]:
        output: dict[str, Any] = super().train_batch(data, loss_function)
        is_last = tensordict_utils.get(data, "update_lr_scheduler", True)
        if is_last and self.is_mp_src_rank_with_outputs() and self.get_data_parallel_rank() == 0:
            # verl joins the ranks' lists, which have a value for each micro-batch.
            figures = figures_for_log(self.bridge)
            output["metrics"] |= {name: [value] for name, value in figures.items()}
        return output

    def forward_backward_batch(
        self, data: Batch, loss_function: Callable[..., object] | None, forward_only: bool = False
    ) -> dict[str, Any]:
        if self in _actors and not forward_only:
            self._step.begin_training()
        reports = (
            self in _actors
            and self.is_mp_src_rank_with_outputs()
            and self._mismatch.wants(data, training=not forward_only)
        )
        if reports:
            tensordict_utils.assign_non_tensor(data, return_model_output=True)
        output: dict[str, Any] = super().forward_backward_batch(data, loss_function, forward_only)
        if reports and (log_probs := output["model_output"].get("log_probs")) is not None:
            self._mismatch.report(data, log_probs)
        return output

    def load_checkpoint(self, *args: object, **kwargs: object) -> None:
        super().load_checkpoint(*args, **kwargs)
        if self in _actors:
            self._step.end_swap()

    def save_checkpoint(self, local_path: str, *args: object, **kwargs: object) -> None:
        super().save_checkpoint(local_path, *args, **kwargs)
        if self in _actors:
            self.bridge.record_rounding(local_path)
            # With `hf_model` among its save_contents, this holds the masters whole.
            if any((whole := Path(local_path, "huggingface")).glob("*.safetensors")):
                self.bridge.record_rounding(whole)

    def get_per_tensor_param(self, *args: object, **kwargs: object) -> tuple[Weights, None]:
        """For the colocated sync and verl's own back ends. Nothing happens until it is read."""
        if self not in _actors:
            return cast(tuple[Weights, None], super().get_per_tensor_param(*args, **kwargs))
        self._step.check_current()
        # The worker's `update_weights` gives the sync's label to the rollout, but not to us.
        label = sys._getframe(1).f_locals.get("global_steps")
        self._mismatch.note_sync(label, self._offered)
        self._offered = None
        return self._served(label), None

    def _served(self, label: int | None) -> Weights:
        get_torch_device().synchronize()  # verl offloads the masters without waiting.
        stream = self.bridge.beside_engine(_FEEDER, _device())
        self._mismatch.note_sync(label, self.bridge.forward_version)
        yield from self._naming.apply(stream)

    def get_per_tensor_param_shard(self, **_: object) -> None:
        raise RefusedError(
            "this checkpoint engine would send the masters, not the served weights: "
            "use the back end `unstick`, `naive` or `nccl`"
        )

    def offer(self) -> _Offer:
        """Collective. Rollouts cannot go on without a sidecar, so it waits out an outage."""
        self._step.check_current()
        get_torch_device().synchronize()
        bridge = self.bridge
        version = bridge.publish() or bridge.wait_for_engines(0, ahead=sys.maxsize)
        self._offered = version
        insecure = bool(_keywords().get("insecure"))
        return _Offer(
            bridge.address, insecure, bridge.run, int(version), bridge.entries, self._naming
        )


class UnstickCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """For rollouts on other GPUs, whose workers fetch from the sidecars. Nothing is gathered."""

    def __init__(self, bucket_size: int, is_master: bool | None = None) -> None:
        self._bucket_size = bucket_size
        # verl gives `is_master` to the trainer's side alone.
        self._is_trainer, self._is_master = is_master is not None, is_master
        self._feeder: tuple[object, Subscriber] | None = None

    def prepare(self) -> _Offer | None:
        if not self._is_trainer:
            return None
        if len(_actors) != 1:
            raise RefusedError(
                f"this worker has {len(_actors)} attached actors, not one: use the strategy fsdp, "
                f"fsdp2 or megatron, and set actor_rollout_ref.model.external_lib={__name__}"
            )
        offer = next(iter(_actors)).offer()
        return offer if self._is_master else None

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[_Offer | None]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        (offer,) = (one for one in metadata if one is not None)
        return {}, {
            "offer": [offer] * rollout_world_size,
            "rank": list(range(rollout_world_size)),
            "world_size": [rollout_world_size] * rollout_world_size,
        }

    def init_process_group(
        self, offer: _Offer | None = None, rank: int = 0, world_size: int = 1
    ) -> None:
        self._offer, self._rank, self._world_size = offer, rank, world_size

    def finalize(self) -> None:
        self._offer = None

    async def send_weights(self, weights: Weights, global_steps: int | None = None) -> None:
        """`prepare` has published them."""

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, torch.Tensor]]:
        offer = self._offer
        assert offer is not None
        stream = whole_tensors.from_sidecar(
            self._subscriber(offer), offer.entries, offer.version, _device(), self._bucket_size
        )
        for named in offer.naming.apply(stream):
            yield named

    def _subscriber(self, offer: _Offer) -> Subscriber:
        """It stays between syncs, so that its sidecar gets each version at the commit."""
        key = offer.address, offer.run, offer.entries, self._rank, self._world_size
        if self._feeder is not None and self._feeder[0] == key:
            return self._feeder[1]
        if self._feeder is not None:
            self._feeder[1].close()
        self._feeder = None
        subscriber = Subscriber(
            offer.address,
            run=offer.run,
            name=_FEEDER,
            rank=self._rank,
            world_size=self._world_size,
            credentials=Credentials(insecure=offer.insecure),
        )
        subscriber.declare(whole_tensors.empty_tensors(offer.entries, torch.device("meta")))
        self._feeder = key, subscriber
        return subscriber


class _Unsupported(BaseEngine):  # type: ignore[misc]
    def __init__(self, **_: object) -> None:
        raise RefusedError(f"{__name__} serves only the strategies fsdp and fsdp2, and megatron")


def _register(engine: type, *strategies: str) -> None:
    # verl takes an engine registered for the device's vendor ahead of its own.
    EngineRegistry.register("language_model", list(strategies), get_device_name(), get_vendor())(
        engine
    )


follow_swaps()
_register(UnstickEngine, "fsdp", "fsdp2")
_register(_Unsupported, "automodel", "fsdp_turbo", "torchtitan", "veomni")
CheckpointEngineRegistry.register("unstick")(UnstickCheckpointEngine)
if MegatronEngine is not None:  # Megatron is installed.
    import unstick.integrations._verl_megatron  # noqa: F401
