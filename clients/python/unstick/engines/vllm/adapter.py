"""vLLM's place for an adapter."""

from typing import Any

import torch
from vllm.lora import request as lora_request
from vllm.lora.layers import FusedMoEWithLoRA
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.utils import parse_fine_tuned_lora_name

from unstick.engines.adapter import AdapterSlot, Config, Tensors
from unstick.engines.engine import Engine
from unstick.errors import RefusedError

# The adapter's id until the server has given it one, which it counts from 1.
_UNNAMED = 2**31 - 1


class VllmSlot(AdapterSlot):
    """`loader` is the model runner's `lora_manager`."""

    def __init__(self, base: Engine, name: str, source: str, loader: Any) -> None:  # noqa: ANN401
        if not hasattr(lora_request, "_TensorLoRARequest"):
            raise RefusedError("this release of vLLM takes no adapter from memory: upgrade it")
        super().__init__(base, name, source)
        self._loader, self._manager = loader, loader._adapter_manager
        # A name that is unloaded and loaded again gets a new id, while requests keep the old one.
        self._ids = {_UNNAMED}
        self._vllms_load, loader._load_adapter = loader._load_adapter, self._load_adapter

    def _load_adapter(self, request: lora_request.LoRARequest) -> object:
        """vLLM calls it when the server names the adapter, and after an eviction."""
        if request.lora_path != self.source:
            return self._vllms_load(request)
        if request.lora_int_id not in self._ids:
            self._manager.remove_adapter(_UNNAMED)
            self._ids = self._ids - {_UNNAMED} | {request.lora_int_id}
        return self._build(request.lora_int_id, *self._last())

    def _build(self, number: int, config: Config, tensors: Tensors) -> Any:  # noqa: ANN401
        unscaled = {
            "lora_alpha": config["r"],
            "alpha_pattern": config.get("rank_pattern"),
            "use_rslora": False,
        }
        return self._vllms_load(
            lora_request._TensorLoRARequest(
                self.name,
                number,
                self.source,
                _lora_tensors=tensors,
                _peft_config=config | unscaled,
            )
        )

    def adjust(self, name: str, tensor: torch.Tensor) -> None:
        """vLLM would scale B in just this way. Done here, the read-back knows the products."""
        module, is_a = parse_fine_tuned_lora_name(name)
        if not is_a:
            tensor *= PEFTHelper.from_dict(self.config).get_rank_and_scaling(module)[1]

    def _modules(self) -> dict[str, Any]:
        modules = self._manager.modules.items()
        return {name: one for name, one in modules if not isinstance(one, FusedMoEWithLoRA)}

    def _buffers(self) -> Tensors:
        buffers = {}
        for name, module in self._modules().items():
            for kind in ("lora_a_stacked", "lora_b_stacked"):
                stacked = getattr(module, kind)
                for at, buffer in enumerate([stacked] if torch.is_tensor(stacked) else stacked):
                    buffers[f"{name}.{kind}[{at}]"] = buffer
        return buffers

    def _slot(self) -> int | None:
        slots: list[int | None] = self._manager.lora_index_to_id
        return slots.index(newest) if (newest := max(self._ids)) in slots else None

    def _write(self, tensors: Tensors, slot: int) -> None:
        adapter = self._build(_UNNAMED, self.config, tensors)
        self._manager._create_merged_loras_inplace(adapter)
        for name, module in self._modules().items():
            if weights := self._manager._get_lora_layer_weights(adapter, name):
                module.set_lora(slot, weights.lora_a, weights.lora_b)

    def _install(self) -> None:
        for number in self._ids:
            self._manager.remove_adapter(number)
        self._loader.add_adapter(lora_request.LoRARequest(self.name, max(self._ids), self.source))
