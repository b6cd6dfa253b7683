"""verl's Megatron engine, attached if it trains. Importing this module registers it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from verl.utils import megatron_utils, tensordict_utils
from verl.utils.device import get_torch_device
from verl.workers.engine.megatron import MegatronEngineWithLMHead

from unstick.errors import RefusedError
from unstick.integrations._logs import figures_for_log
from unstick.integrations._verl_mismatch import Batch, MismatchReporter
from unstick.integrations.verl import (
    _FEEDER,
    Weights,
    _actors,
    _device,
    _keywords,
    _Offer,
    _register,
)
from unstick.layout import SavedTensor
from unstick.records import Version
from unstick.trainer import whole_tensors


@dataclass(frozen=True)
class _AsSaved:
    """Under Megatron, verl gives rollouts the names and layout of a checkpoint."""

    layout: list[SavedTensor]

    def apply(self, stream: whole_tensors.Stream) -> Weights:
        return whole_tensors.as_saved(stream, self.layout)


class UnstickMegatronEngine(MegatronEngineWithLMHead):  # type: ignore[misc]
    """Unstick's bridge is `unstick`, since `bridge` is verl's converter."""

    def initialize(self) -> None:
        # Not sooner: whoever trains with FSDP may have any release of Megatron installed.
        from unstick.integrations import megatron

        trains = not self.engine_config.forward_only
        if trains and self._qat_enabled:
            raise RefusedError("quantization-aware training rounds the weights in its own way")
        if trains and self.model_config.lora.get("rank", 0):
            raise RefusedError("LoRA is not supported under Megatron: set model.lora.rank=0")
        super().initialize()
        if not trains:
            return
        with self._on_device():
            self.unstick = megatron.attach(
                self.module, self.optimizer, pretrained=self.model_config.hf_config, **_keywords()
            )
            self.unstick.refresh()
        self._naming = _AsSaved(self.unstick.layout)
        self._mismatch = MismatchReporter(self.unstick)
        self._offered: Version | None = None
        _actors.add(self)

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        """The model and its masters, without gradients or Adam's state."""
        megatron_utils.load_megatron_model_to_gpu(self.module, load_grad=False)
        megatron_utils.load_megatron_copy_params(self.optimizer)
        get_torch_device().synchronize()  # verl copies without waiting.
        try:
            yield
        finally:
            if self.is_optimizer_offload_enabled and self.mode != "train":
                megatron_utils.offload_megatron_copy_params(self.optimizer)
            if self.is_param_offload_enabled and self.mode is None:
                megatron_utils.offload_megatron_model_to_cpu(self.module)

    def train_batch(self, data: Batch, loss_function: Callable[..., object]) -> dict[str, Any]:
        output: dict[str, Any] = super().train_batch(data, loss_function)
        is_last = tensordict_utils.get(data, "update_lr_scheduler", True)
        if is_last and self.is_mp_src_rank_with_outputs() and self.get_data_parallel_rank() == 0:
            figures = figures_for_log(self.unstick)
            output["metrics"] |= {name: [value] for name, value in figures.items()}
        return output

    def forward_backward_batch(
        self, data: Batch, loss_function: Callable[..., object] | None, forward_only: bool = False
    ) -> dict[str, Any]:
        reports = (
            self in _actors
            and self.is_mp_src_rank_with_outputs()
            and self._mismatch.wants(data, training=not forward_only)
        )
        output: dict[str, Any] = super().forward_backward_batch(data, loss_function, forward_only)
        if reports and (log_probs := output["model_output"].get("log_probs")) is not None:
            self._mismatch.report(data, log_probs)
        return output

    def load_checkpoint(self, *args: object, **kwargs: object) -> None:
        super().load_checkpoint(*args, **kwargs)
        if self in _actors:
            with self._on_device():
                # verl would leave the old masters, which would replace the loaded weights.
                if not self.checkpoint_mananager.should_load_optimizer:
                    self.optimizer.reload_model_params()
                self.unstick.refresh()

    def get_per_tensor_param(self, *args: object, **kwargs: object) -> tuple[Weights, None]:
        """For the colocated sync and verl's own back ends. Nothing happens until it is read."""
        if self not in _actors:
            return cast(tuple[Weights, None], super().get_per_tensor_param(*args, **kwargs))
        label = sys._getframe(1).f_locals.get("global_steps")
        self._mismatch.note_sync(label, self._offered)
        self._offered = None
        return self._served(label), None

    def _served(self, label: int | None) -> Weights:
        with self._on_device():  # To the end, since an outage has the ranks send their own shards.
            stream = self.unstick.beside_engine(_FEEDER, _device())
            self._mismatch.note_sync(label, self.unstick.forward_version)
            yield from self._naming.apply(stream)

    def get_per_tensor_param_shard(self, **_: object) -> None:
        raise RefusedError(
            "this checkpoint engine would publish no version: "
            "use the back end `unstick`, `naive` or `nccl`"
        )

    def offer(self) -> _Offer:
        """Collective. Rollouts cannot go on without a sidecar, so it waits out an outage."""
        bridge = self.unstick
        with self._on_device():
            version = bridge.publish() or bridge.wait_for_engines(0, ahead=sys.maxsize)
        self._offered = version
        insecure = bool(_keywords().get("insecure"))
        return _Offer(
            bridge.address, insecure, bridge.run, int(version), bridge.entries, self._naming
        )


_register(UnstickMegatronEngine, "megatron")
