"""SGLang's place for an adapter. It cannot replace one by itself while requests wait for it."""

from typing import Any

from sglang.srt.lora.lora import LoRAAdapter
from sglang.srt.lora.lora_config import LoRAConfig
from sglang.srt.lora.lora_registry import LoRARef

from unstick.engines.adapter import AdapterSlot, Config, Tensors
from unstick.engines.engine import Engine
from unstick.errors import RefusedError

_OF_LAYERS = "A_buffer", "B_buffer"
_OTHERS = (
    "embedding_A_buffer",
    "embedding_B_buffer",
    "lm_head_A_buffer",
    "lm_head_B_buffer",
    "new_embeddings_buffer",
)


def _with_targets(config: Config, tensors: Tensors) -> Config:
    """SGLang knows no patterns of modules. The tensors' names tell which they are."""
    modules = {name.rpartition(".lora_")[0] for name in tensors}
    return config | {"target_modules": sorted(modules)}


def _check(outcome: Any) -> None:  # noqa: ANN401
    if not outcome.success:
        raise RefusedError(f"SGLang refuses the adapter: {outcome.error_message}")


class SglangSlot(AdapterSlot):
    """`manager` is the model runner's `lora_manager`."""

    def __init__(self, base: Engine, name: str, source: str, manager: Any) -> None:  # noqa: ANN401
        super().__init__(base, name, source)
        self._manager = manager
        # Until the server names the adapter.
        self._reference = LoRARef(lora_name=name, lora_path=source, pinned=True)
        self._sglangs_load, manager.load_lora_adapter = manager.load_lora_adapter, self._load

    def _load(self, reference: LoRARef) -> object:
        """SGLang calls it when the server names an adapter."""
        if reference.lora_path != self.source:
            return self._sglangs_load(reference)
        _check(self._manager.unload_lora_adapter(self._reference))
        self._reference = reference
        self._install()
        return self._manager.create_lora_update_result(success=True)

    def _buffers(self) -> Tensors:
        pool = self._manager.memory_pool
        return {
            f"{kind}[{module}][{layer}]": buffer
            for kind in _OF_LAYERS
            for module, layers in getattr(pool, kind).items()
            for layer, buffer in enumerate(layers)
            if buffer is not None
        } | {
            f"{kind}[{module}]": buffer
            for kind in _OTHERS
            for module, buffer in getattr(pool, kind).items()
        }

    def _slot(self) -> int | None:
        slots: dict[str, int] = self._manager.memory_pool.uid_to_buffer_id
        return slots.get(self._reference.lora_id)

    def _write(self, tensors: Tensors, slot: int) -> None:
        manager, uid = self._manager, "dry run"
        if not self.is_resident() and manager.num_pinned_loras >= manager.max_device_loras - 1:
            raise RefusedError(
                "it can pin no more adapters: unload one, or raise --max-device-loras"
            )
        adapter = LoRAAdapter(
            uid,
            LoRAConfig.from_dict(_with_targets(self.config, tensors)),
            manager.base_hf_config,
            manager.load_config,
            manager.lora_backend,
            base_model=manager.base_model,
        )
        adapter.initialize_weights_from_tensors(tensors)
        manager.memory_pool.load_lora_weight_to_buffer(
            uid,
            slot,
            adapter,
            manager.lora_modules,
            manager.embed_tokens_module,
            manager.lm_head_module,
        )

    def _install(self) -> None:
        manager, (config, tensors) = self._manager, self._last()
        _check(manager.unload_lora_adapter(self._reference))
        config = _with_targets(config, tensors)
        _check(manager.load_lora_adapter_from_tensors(self._reference, tensors, config))
        manager.fetch_new_loras({self._reference.lora_id})
