"""How vLLM's models are reloaded, which has changed twice."""

import contextlib
import fnmatch
import functools
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from vllm.config import VllmConfig

from unstick.engines.adapter import AdapterSlot
from unstick.engines.engine import Engine
from unstick.errors import RefusedError

_RELOAD = "vllm.model_executor.model_loader.reload"
# Any fp8 model has them for its KV cache. They are 1 unless a checkpoint has its own.
_CACHE_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")


def _watched(loader: Callable[..., object]) -> Callable[..., object]:
    """Its `called` tells whether it has been."""

    @functools.wraps(loader)
    def watched(*args: object, **kwargs: object) -> object:
        vars(watched)["called"] = True
        return loader(*args, **kwargs)

    vars(watched)["called"] = False
    return watched


class VllmEngine(Engine):
    def __init__(self, model: torch.nn.Module, config: VllmConfig, device: torch.device) -> None:
        parallel = config.parallel_config
        replica = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
        size = parallel.world_size
        rank = replica * size + parallel.rank % size
        super().__init__(model, device, rank, size * parallel.data_parallel_size)
        self._config = config.model_config
        self._reload: Any = importlib.util.find_spec(_RELOAD) and importlib.import_module(_RELOAD)
        self._moves_experts = bool(getattr(parallel, "enable_eplb", False))
        self._kernels: list[tuple[Any, object]] = []
        self.lora_manager: object = None
        """The model runner's, if vLLM serves adapters."""

    def make_slot(self, name: str, source: str) -> AdapterSlot:
        from unstick.engines.vllm.adapter import VllmSlot

        return VllmSlot(self, name, source, self.lora_manager)

    def begin(self) -> None:
        self._check_experts_stay()
        if hasattr(self._reload, "start_reload"):
            self._reload.start_reload(self.model)
        elif self._reload:
            self._reload.initialize_layerwise_reload(self.model)
        elif self._config.quantization:
            raise RefusedError("this release of vLLM cannot reload a quantized model")
        self._set_aside_cpu_kernels()

    def finish(self) -> None:
        try:
            if hasattr(self._reload, "finish_reload"):
                self._reload.finish_reload(self.model, self._config, self.device)
            elif self._reload:
                self._reload.finalize_layerwise_reload(self.model, self._config)
        finally:
            while self._kernels:
                method, kernel = self._kernels.pop()
                if method.moe_kernel is None:  # Its experts were not loaded.
                    method.moe_kernel = kernel

    def _check_experts_stay(self) -> None:
        if self._moves_experts:
            raise RefusedError(
                "after vLLM has moved its experts, it would load weights into their first places: "
                "start it without --enable-eplb"
            )

    def _reloads_in_place(self) -> bool:
        direct = getattr(self._reload, "direct", None)
        return direct is not None and bool(direct.reloads_directly(self.model))

    def check_can_fill(self, parameters: set[str]) -> None:
        """Layer by layer, vLLM keeps only what goes through a parameter's own loader."""
        for name, parameter in self.model.named_parameters():
            loader = getattr(parameter, "weight_loader", None)
            if name in parameters and not getattr(loader, "called", True):
                raise RefusedError(
                    f"vLLM reloads this model layer by layer, which would lose {name}: start it "
                    "with VLLM_RELOAD_MODE=direct in its environment"
                )

    def check_can_keep(self, parameters: list[str]) -> None:
        if not self._reloads_in_place():
            return
        preserved = getattr(self._config, "sleep_preserve_parameter_names", None) or ()
        for name in parameters:
            zeroed = self.is_padded(self.model.get_parameter(name))
            if zeroed or not any(fnmatch.fnmatchcase(name, pattern) for pattern in preserved):
                raise RefusedError(
                    f"vLLM reloads in place, and then cannot leave {name} as it is: start it "
                    "with VLLM_RELOAD_MODE=layerwise in its environment"
                )

    def takes_directly(self, parameter: str) -> bool:
        module = self.model.get_submodule(parameter.rpartition(".")[0])
        return (
            self._reloads_in_place()
            and hasattr(module, "moe_config")
            and not self.may_repack(parameter)
        )

    def note_written(self, parameter: str) -> None:
        self._reload.direct.mark_loaded(self.model, parameter)

    def is_derived(self, parameter: str) -> bool:
        if not self._reload:
            return False
        path, _, name = parameter.rpartition(".")
        module = self.model.get_submodule(path)
        recorded = self._reload.layerwise.get_layerwise_info(module).restore_metadata[0]
        return self._reload.layerwise.is_deferred_attention_layer(module) and (
            name not in recorded or name in _CACHE_SCALES
        )

    def _set_aside_cpu_kernels(self) -> None:
        """vLLM packs experts for the CPU only as it builds their kernel, so not on a reload.

        The kernel would then misread the right bits. This has it built again.
        """
        for module in self.model.modules() if self._reload and self.device.type == "cpu" else ():
            method: Any = getattr(module, "quant_method", None)
            if hasattr(method, "unquantized_backend") and getattr(method, "moe_kernel", None):
                self._kernels.append((method, method.moe_kernel))
                method.moe_kernel = None

    def abandon(self) -> None:
        # A layer that was left half loaded would count those tensors toward the next version.
        for module in self.model.modules() if self._reload else ():
            info = self._reload.layerwise.get_layerwise_info(module)
            info.loaded_weights.clear()
            info.load_numel = 0
        self.finish()

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Loaders expect a checkpoint's layout, so meta parameters in that layout stand in."""
        self._check_experts_stay()
        if not self._reload:
            yield
            return
        with contextlib.ExitStack() as undo:
            stand_ins: dict[int, torch.Tensor] = {}
            for module in list(self.model.modules()):
                parameters = self._checkpoint_parameters(module, stand_ins)
                undo.callback(vars(module).update, _parameters=module._parameters)
                vars(module).update(_parameters=parameters)
            # Without it, some models expect a whole checkpoint in each call.
            if lifecycle := getattr(self._reload, "lifecycle", None):
                undo.callback(vars(lifecycle).update, _weight_update_active=False)
                lifecycle._weight_update_active = True
            yield

    def _checkpoint_parameters(
        self, module: torch.nn.Module, stand_ins: dict[int, torch.Tensor]
    ) -> dict[str, torch.Tensor | None]:
        """`stand_ins` keeps tied parameters tied."""
        layerwise, meta = self._reload.layerwise, self._reload.meta
        live = module._parameters
        recorded = layerwise.get_layerwise_info(module).restore_metadata[0]
        if not recorded or layerwise.is_deferred_attention_layer(module):
            recorded = live
        parameters: dict[str, torch.Tensor | None] = {n: None for n in live if live[n] is None}
        for name, parameter in (
            {n: live[n] for n in live.keys() & meta.SKIP_TENSORS} | recorded
        ).items():
            if parameter is not None:
                # A meta tensor has a storage too, and each stand-in needs its own.
                stand_in = torch.empty_like(parameter.data, device="meta")
                stand_in.__class__, stand_in.__dict__ = type(parameter), dict(vars(parameter))
                if hasattr(parameter, "weight_loader"):
                    stand_in.weight_loader = layerwise._get_original_loader(parameter)  # type: ignore[attr-defined]
                meta.restore_layer_refs(stand_in, module)
                loader = vars(stand_in).get("weight_loader")
                if loader and hasattr(module, "moe_config") and not self._reloads_in_place():
                    vars(stand_in)["weight_loader"] = _watched(loader)
                key = id(parameter if live.get(name) is None else live[name])
                parameters[name] = stand_ins.setdefault(key, stand_in)
        return parameters

    def is_padded(self, parameter: torch.Tensor) -> bool:
        return bool(getattr(parameter, "fill_on_reload", False))
