"""FSDP2, alone, as HSDP or over tensor parallelism: each all-gather starts from our own shard."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from unstick.errors import RefusedError
from unstick.trainer.model import (
    MARKER,
    Master,
    ModelSetup,
    forward_buffer,
    local_of,
    piece_of,
    require,
    unsupported_release,
)
from unstick.trainer.passes import uncompiled
from unstick.trainer.pieces import Piece
from unstick.trainer.substitution import Slot, substitute


class _Weight:
    """One FSDPParam. FSDP gathers from its `_sharded_param_data`, which is normally the master."""

    def __init__(self, param: Any, slots: list[Slot], names: tuple[str, ...]) -> None:  # noqa: ANN401
        self.param, self.slots, self.names = param, slots, names
        self._resetting = False
        self.forward: torch.Tensor | None = None
        self.buffers_made = 0

    def serve(self, dtype: torch.dtype) -> None:
        self._dtype, self._reset = dtype, self.param.reset_sharded_param
        self._take_over()
        # FSDP points it back at the master on first use, and after each load or move.
        self.param.reset_sharded_param = self._reset_and_take_over

    def restore(self) -> None:
        del self.param.reset_sharded_param
        self.param._sharded_param_data = self._padded_master

    def read(self, parameter: torch.Tensor) -> torch.Tensor:
        """A fused loss reads the head without calling it, and gathers the master by itself."""
        if parameter.dtype != torch.float32 or self._resetting:
            return parameter
        assert isinstance(parameter, DTensor)
        assert self.forward is not None
        local = parameter._local_tensor
        served = DTensor.from_local(
            self.forward[: local.numel()].view(local.shape).float(),
            parameter.device_mesh,
            parameter.placements,
            shape=parameter.shape,
            stride=parameter.stride(),
        ).to(local.device)  # `from_local` moves an offloaded shard to the mesh's GPU.
        return served - (parameter.detach() - parameter)

    def _take_over(self) -> None:
        self._padded_master = self.param._sharded_param_data
        old = self.forward
        self.forward = forward_buffer(self._padded_master, self._dtype, old)
        self.buffers_made += self.forward is not old
        self.param._sharded_param_data = self.forward

    def _reset_and_take_over(self) -> None:
        self.param._sharded_param_data = self._padded_master
        self._resetting = True
        try:
            self._reset()
        finally:
            self._resetting = False
            self._take_over()


def _groups_of(module: FSDPModule) -> list[Any]:
    require(module, "_get_fsdp_state")
    state: Any = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    require(state, "_fsdp_param_group")
    return [state._fsdp_param_group] if state._fsdp_param_group else []


class Fsdp2(ModelSetup):
    def _claim(self) -> None:
        self._units = [module for module in self._paths if isinstance(module, FSDPModule)]
        self._groups = {group: unit for unit in self._units for group in _groups_of(unit)}
        self._weights: dict[Any, _Weight] = {}
        for group in self._groups:
            require(group, "fsdp_params", "reshard", "wait_for_unshard", "_all_gather_result")
        self.release()
        for group in self._groups:
            for param in group.fsdp_params:
                self._weights[param] = self._weight_of(param)
        served = [weight for weight in self._weights.values() if weight.forward is not None]
        substitute({slot: w for w in served for slot in w.slots}, self.passes, self._undo)
        for state in {unit._get_fsdp_state(): None for unit in self._units}:
            self._watch_methods(state)
        self._undo.callback(self.release)

    def _watch_methods(self, state: Any) -> None:  # noqa: ANN401
        """A method given to `register_fsdp_forward_method` gathers with no module hook run."""
        require(state, "_pre_forward", "_post_forward")
        gather, finish = state._pre_forward, state._post_forward

        def before(*args: object) -> object:
            self.passes.enter(state)
            return gather(*args)

        def after(*args: object) -> object:
            self.passes.leave(state)
            return finish(*args)

        state._pre_forward, state._post_forward = uncompiled(before), uncompiled(after)
        self._undo.callback(delattr, state, "_pre_forward")
        self._undo.callback(delattr, state, "_post_forward")

    def _weight_of(self, param: Any) -> _Weight:  # noqa: ANN401
        require(param, "_sharded_param_data", "reset_sharded_param", "sharded_param")
        require(param, "_module_info", "mp_policy")
        info = param._module_info
        slots = [(info.module, info.param_name)]
        slots += zip(info.shared_modules, info.shared_param_names, strict=True)
        if any(module not in self._paths for module, _ in slots):
            raise RefusedError("the model shares an FSDP group with modules outside it")
        self._claimed.update(slots)
        weight = _Weight(param, slots, self._names(slots))
        if hasattr(local_of(param.sharded_param), "fsdp_pre_all_gather"):
            raise RefusedError(f"{weight.names[0]} has an all-gather extension of its own")
        # Trainers replace parameters after sharding, and FSDP catches up only on first use.
        param.reset_sharded_param()
        names, stored = weight.names, param.sharded_param.dtype
        cast = self._is_cast(names, stored, param.mp_policy.param_dtype)
        if self._rounding and (cast or self._is_adapted(names, stored)):
            weight.serve(self._rounding.dtype)
            self._undo.callback(weight.restore)
        return weight

    def probe(self) -> None:
        served = {
            group: weights
            for group in self._groups
            if (
                weights := [
                    w for p in group.fsdp_params if (w := self._weights[p]).forward is not None
                ]
            )
        }
        if not served:
            return
        group = min(served, key=lambda g: sum(p.sharded_param.numel() for p in g.fsdp_params))
        for weight in served[group]:
            assert weight.forward is not None
            weight.forward.fill_(MARKER)
        self._groups[group].unshard()
        gathered = [local_of(weight.param.unsharded_param) for weight in served[group]]
        arrived = all(bool((tensor == MARKER).all()) for tensor in gathered)
        self.release()
        if not arrived:
            raise unsupported_release("its FSDP2 gathers other weights than those it is given")

    def mark(self) -> object:
        """Masters that are offloaded and brought back may look the same, but our copy is new."""
        return super().mark(), sum(weight.buffers_made for weight in self._weights.values())

    def _claimed_masters(self) -> Iterator[Master]:
        for param, weight in self._weights.items():
            master = param.sharded_param
            yield Master(weight.names[0], master, local_of(master), weight.forward is not None)

    def _claimed_pieces(self) -> Iterator[Piece]:
        for param, weight in self._weights.items():
            if weight.forward is not None and param._sharded_param_data is not weight.forward:
                raise RefusedError(f"something has replaced the forward copy of {weight.names[0]}")
            yield piece_of(weight.names, param.sharded_param, weight.forward)

    def entrances(self) -> Iterable[nn.Module]:
        return [unit for unit in self._units if isinstance(unit, nn.Module)]

    def release(self) -> None:
        for group in self._groups:
            if group._all_gather_result is not None:
                group.wait_for_unshard()
            group.reshard()
