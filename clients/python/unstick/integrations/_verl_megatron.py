"""verl's Megatron engine, attached if it trains. Importing this module registers it."""

import contextlib
import functools
from collections.abc import Iterator

from verl.utils import megatron_utils
from verl.utils.device import get_torch_device
from verl.workers.engine.megatron import MegatronEngineWithLMHead

from unstick.errors import RefusedError
from unstick.integrations._verl_actor import Actor, Naming, actors, keywords, register
from unstick.trainer import Bridge, whole_tensors


class UnstickMegatronEngine(Actor, MegatronEngineWithLMHead):  # type: ignore[misc]
    """Its `bridge` is verl's own converter."""

    def _check_lora(self) -> None:
        if self.model_config.lora.get("rank", 0):
            raise RefusedError("LoRA is not supported under Megatron: set model.lora.rank=0")

    def _attach(self) -> tuple[Bridge, Naming]:
        # Not sooner: whoever trains with FSDP may have any release of Megatron installed.
        from unstick.integrations import megatron

        with self._publishing():
            self._attached = bridge = megatron.attach(
                self.module, self.optimizer, pretrained=self.model_config.hf_config, **keywords()
            )
            bridge.refresh()
        return bridge, functools.partial(whole_tensors.as_saved, layout=bridge.layout)

    @contextlib.contextmanager
    def _publishing(self) -> Iterator[None]:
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

    def load_checkpoint(self, *args: object, **kwargs: object) -> None:
        super().load_checkpoint(*args, **kwargs)
        if self in actors:
            with self._publishing():
                # verl would leave the old masters, which would replace the loaded weights.
                if not self.checkpoint_mananager.should_load_optimizer:
                    self.optimizer.reload_model_params()
                self._attached.refresh()


register(UnstickMegatronEngine, "megatron")
