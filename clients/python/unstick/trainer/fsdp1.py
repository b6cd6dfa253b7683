"""FSDP1: each flat parameter's low-precision shard is copied from ours, not from the masters."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, _runtime_utils

from unstick.errors import RefusedError
from unstick.trainer.model import (
    MARKER,
    Master,
    ModelSetup,
    forward_buffer,
    require,
    unsupported_release,
)
from unstick.trainer.pieces import Piece, some
from unstick.trainer.substitution import Slot

_runtime: Any = _runtime_utils


class _Unit:
    """One FSDP instance with a flat parameter. `names` are those of its parts."""

    def __init__(self, state: Any, names: list[tuple[str, ...]]) -> None:  # noqa: ANN401
        self.state, self.handle, self.names = state, state._handle, names
        self.flat = self.handle.flat_param
        self.forward: torch.Tensor | None = None

    def serve(self, dtype: torch.dtype) -> None:
        self.forward = forward_buffer(self.flat._local_shard, dtype)
        cast = self.handle._use_low_precision_shard

        def cast_ours() -> None:
            masters, self.flat._local_shard = self.flat._local_shard, self.forward
            try:
                cast()
            finally:
                self.flat._local_shard = masters

        self.handle._use_low_precision_shard = cast_ours

    def restore(self) -> None:
        del self.handle._use_low_precision_shard

    def _parts(self) -> list[slice]:
        """Where each original parameter lies in this rank's shard."""
        infos = self.flat._shard_param_infos
        ranges = [(info.offset_in_shard or 0, info.numel_in_shard or 0) for info in infos]
        return [slice(at, at + count) for at, count in ranges]

    def masters(self) -> Iterator[Master]:
        """One for each original parameter, so that a change to a small one is noticed."""
        shard = self.flat._local_shard.detach()
        held = self.flat._params or [self.flat] * len(self.names)
        for names, parameter, part in zip(self.names, held, self._parts(), strict=True):
            yield Master(names[0], parameter, shard[part], self.forward is not None)

    def pieces(self) -> Iterator[Piece]:
        masters = self.flat._local_shard.detach()
        if self.forward is not None:
            self.forward = forward_buffer(masters, self.forward.dtype, self.forward)
        shapes, infos = self.flat._shapes, self.flat._shard_param_infos
        for names, shape, info, part in zip(self.names, shapes, infos, self._parts(), strict=True):
            forward = None if self.forward is None else self.forward[part]
            start = info.intra_param_start_idx or 0
            yield Piece(names, tuple(shape), masters[part], forward, start=start)


def _slots_of(flat: Any) -> list[list[Slot]]:  # noqa: ANN401
    slots = {(i.module, i.param_name): [(i.module, i.param_name)] for i in flat._param_infos}
    for tie in flat._shared_param_infos:
        slots[tie.prim_module, tie.prim_param_name].append((tie.module, tie.param_name))
    return list(slots.values())


class Fsdp1(ModelSetup):
    def _claim(self) -> None:
        require(_runtime, "_lazy_init", "_reshard")
        self._states: list[Any] = [
            m for m in self._paths if isinstance(m, FullyShardedDataParallel)
        ]
        self._units = []
        for state in self._states:
            # It casts the buffers, whose dtypes must be final before the first version.
            _runtime._lazy_init(state, state)
            require(state, "_handle")
            if state._handle is not None:
                self._units.append(self._unit_of(state))
        self.release()
        self._undo.callback(self.release)

    def _unit_of(self, state: Any) -> _Unit:  # noqa: ANN401
        handle = state._handle
        require(handle, "flat_param", "_use_low_precision_shard", "_fwd_bwd_param_dtype")
        require(handle, "pre_unshard", "needs_unshard", "_use_full_prec_in_eval", "_training_state")
        flat = handle.flat_param
        require(flat, "_local_shard", "_shard_param_infos", "_param_infos", "_shared_param_infos")
        require(flat, "_shapes", "_contiguities", "_param_extensions", "_params")
        parts = _slots_of(flat)
        self._claimed.update(slot for slots in parts for slot in slots)
        self._claimed.add((state.module, "_flat_param"))
        unit = _Unit(state, [self._names(slots) for slots in parts])
        names = [name for tie in unit.names for name in tie]
        if any(flat._param_extensions) or not all(flat._contiguities):
            raise RefusedError(
                f"FSDP1 holds {some(names)} as tensor-parallel or strided parameters: use FSDP2"
            )
        if self._rounding and self._is_cast(
            names, flat._local_shard.dtype, handle._fwd_bwd_param_dtype
        ):
            if handle._use_full_prec_in_eval:
                raise RefusedError("FSDP_USE_FULL_PREC_IN_EVAL would evaluate with the masters")
            unit.serve(self._rounding.dtype)
            self._undo.callback(unit.restore)
        return unit

    def probe(self) -> None:
        for unit in self._units:
            if unit.forward is not None:
                unit.forward.fill_(MARKER)
                unit.handle.pre_unshard()
                arrived = bool((unit.flat.data == MARKER).all())
                unit.handle.reshard(False)
                unit.handle._free_low_precision_sharded_param()
                if not arrived:
                    raise unsupported_release(
                        "its FSDP1 casts other weights than those it is given"
                    )
                return

    def _claimed_masters(self) -> Iterator[Master]:
        for unit in self._units:
            if (
                unit.handle._training_state.name == "SUMMON_FULL_PARAMS"
                and unit.forward is not None
            ):
                raise RefusedError(
                    "inside summon_full_params the model would compute with its fp32 masters, "
                    "not with the served weights"
                )
            yield from unit.masters()

    def _claimed_pieces(self) -> Iterator[Piece]:
        for unit in self._units:
            yield from unit.pieces()

    def entrances(self) -> Iterable[nn.Module]:
        return [*self._states, self._states[0].module]

    def release(self) -> None:
        for unit in self._units:
            if unit.handle.uses_sharded_strategy and not unit.handle.needs_unshard():
                _runtime._reshard(unit.state, unit.handle, True)
