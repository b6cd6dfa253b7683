"""verl: importing this module registers its training engines and the checkpoint engine `unstick`.

The options of `unstick.attach` come from UNSTICK_OPTIONS, as a JSON object.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from typing import Any

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.utils import tensordict_utils
from verl.utils.device import get_torch_device
from verl.utils.model import convert_weight_keys
from verl.workers.engine import BaseEngine, MegatronEngine
from verl.workers.engine.fsdp.transformer_impl import FSDPEngineWithLMHead
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from unstick.credentials import Credentials
from unstick.errors import RefusedError
from unstick.integrations._verl_actor import (
    FEEDER,
    Actor,
    Naming,
    Offer,
    Weights,
    actors,
    device,
    keywords,
    register,
)
from unstick.integrations._verl_mismatch import Batch
from unstick.integrations._verl_swaps import StepOfMasters, follow_swaps
from unstick.subscriber import Subscriber
from unstick.trainer import Bridge, attach, whole_tensors


def _as_verl_converts(
    renamed: dict[str, str], model_type: str, stream: whole_tensors.Stream
) -> Weights:
    named = ((renamed[name], tensor) for entry, tensor in stream for name in entry.names)
    yield from unfuse_moe_params(named, model_type)


class UnstickEngine(Actor, FSDPEngineWithLMHead):  # type: ignore[misc]
    """verl's FSDP1 and FSDP2 engine, attached if it trains."""

    def _check_lora(self) -> None:
        merges = keywords().get("lora", "merged") == "merged" and self.model_config.lora.get(
            "merge"
        )
        if self._is_lora and not merges:
            raise RefusedError(
                "under verl a LoRA is served only merged, since verl's sync of adapters would "
                "not send the served bits: set actor_rollout_ref.model.lora.merge=true"
            )

    def _attach(self) -> tuple[Bridge, Naming]:
        options = keywords()
        if self._is_lora:
            options["lora"] = "merged"
        self._step = StepOfMasters(self.module, self.optimizer)
        self.bridge = attach(self.module, self.optimizer, step=self._step, **options)
        names = {name: name for entry in self.bridge.entries for name in entry.names}
        converted = convert_weight_keys(names, getattr(self.module, "module", self.module))
        renamed = {name: new for new, name in converted.items()}
        model_type = self.model_config.hf_config.model_type
        return self.bridge, functools.partial(_as_verl_converts, renamed, model_type)

    @contextlib.contextmanager
    def _publishing(self) -> Iterator[None]:
        get_torch_device().synchronize()  # verl offloads the masters without waiting.
        yield

    def _before_pass(self, data: Batch, *, training: bool, reports: bool) -> None:
        if training:
            self._step.begin_training()
        if reports:
            tensordict_utils.assign_non_tensor(data, return_model_output=True)

    def _before_sync(self) -> None:
        self._step.check_current()

    def load_checkpoint(self, *args: object, **kwargs: object) -> None:
        super().load_checkpoint(*args, **kwargs)
        if self in actors:
            self._step.end_swap()

    def save_checkpoint(self, local_path: str, *args: object, **kwargs: object) -> None:
        super().save_checkpoint(local_path, *args, **kwargs)
        if self in actors:
            self.bridge.record_rounding(local_path)
            # With `hf_model` among its save_contents, this holds the masters whole.
            if any((whole := Path(local_path, "huggingface")).glob("*.safetensors")):
                self.bridge.record_rounding(whole)


class UnstickCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """For rollouts on other GPUs, whose workers fetch from the sidecars. Nothing is gathered."""

    def __init__(self, bucket_size: int, is_master: bool | None = None) -> None:
        self._bucket_size = bucket_size
        # verl gives `is_master` to the trainer's side alone.
        self._is_trainer, self._is_master = is_master is not None, is_master
        self._feeder: tuple[object, Subscriber] | None = None

    def prepare(self) -> Offer | None:
        if not self._is_trainer:
            return None
        if len(actors) != 1:
            raise RefusedError(
                f"this worker has {len(actors)} attached actors, not one: use the strategy fsdp, "
                f"fsdp2 or megatron, and set actor_rollout_ref.model.external_lib={__name__}"
            )
        offer = next(iter(actors)).offer()
        return offer if self._is_master else None

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[Offer | None]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        (offer,) = (one for one in metadata if one is not None)
        return {}, {
            "offer": [offer] * rollout_world_size,
            "rank": list(range(rollout_world_size)),
            "world_size": [rollout_world_size] * rollout_world_size,
        }

    def init_process_group(
        self, offer: Offer | None = None, rank: int = 0, world_size: int = 1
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
            self._subscriber(offer), offer.entries, offer.version, device(), self._bucket_size
        )
        for named in offer.naming(stream):
            yield named

    def _subscriber(self, offer: Offer) -> Subscriber:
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
            name=FEEDER,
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


follow_swaps()
register(UnstickEngine, "fsdp", "fsdp2")
register(_Unsupported, "automodel", "fsdp_turbo", "torchtitan", "veomni")
CheckpointEngineRegistry.register("unstick")(UnstickCheckpointEngine)
if MegatronEngine is not None:  # Megatron is installed.
    import unstick.integrations._verl_megatron  # noqa: F401
