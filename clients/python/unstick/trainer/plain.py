"""One process, or DDP: the model reads our 16-bit tensors in place of its parameters."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from unstick.errors import RefusedError
from unstick.trainer.model import Master, ModelSetup, forward_buffer, parameter_in, piece_of
from unstick.trainer.pieces import Piece, matches
from unstick.trainer.substitution import Slot, substitute


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(context: object, master: torch.Tensor, served: torch.Tensor) -> torch.Tensor:
        return served.view_as(served)

    @staticmethod
    def backward(context: object, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.float(), None


class _Weight:
    def __init__(self, slots: list[Slot], names: tuple[str, ...], dtype: torch.dtype) -> None:
        self.slots, self.names = slots, names
        self.forward = forward_buffer(self.master(), dtype)
        self._last: tuple[object, Piece] | None = None

    def master(self) -> torch.Tensor:
        first, *others = map(parameter_in, self.slots)
        if any(other is not first for other in others):
            tie = " and ".join(self.names)
            raise RefusedError(f"{tie} have come untied: load checkpoints without assign=True")
        return first

    def piece(self) -> Piece:
        master = self.master()
        memory = master.data_ptr(), master.shape, master.stride(), master.dtype, id(master)
        if self._last is not None and self._last[0] == memory:
            return self._last[1]
        self.forward = forward_buffer(master, self.forward.dtype, self.forward)
        piece = piece_of(self.names, master, self.forward)
        # On a GPU, holding on to it would defeat offloading.
        self._last = (memory, piece) if master.is_cpu and not torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        return piece

    def read(self, parameter: torch.Tensor) -> torch.Tensor:
        if not (torch.is_grad_enabled() and parameter.requires_grad):
            return self.forward
        served: torch.Tensor = _StraightThrough.apply(parameter, self.forward)
        return served


class Plain(ModelSetup):
    def _claim(self) -> None:
        self._weights: list[_Weight] = []
        if self._rounding is None:
            return
        for slots in self._tied_slots("_parameters"):
            parameter, names = parameter_in(slots[0]), self._names(slots)
            if isinstance(parameter, DTensor):
                raise RefusedError(
                    f"{names[0]} is a DTensor outside FSDP2: apply fully_shard over the tensor "
                    "parallelism, if need be on a mesh dimension of size 1"
                )
            rounded = parameter.dtype == torch.float32 and not matches(names, self._keep)
            if rounded or self._is_adapted(names, parameter.dtype):
                if not parameter.is_contiguous():
                    raise RefusedError(f"{names[0]} is not contiguous")
                self._weights.append(_Weight(slots, names, self._rounding.dtype))
                self._claimed.update(slots)
        served = {id(weight.master()) for weight in self._weights}
        owners = [m for m in self._paths if any(id(p) in served for p in m.parameters())]
        substitutes = {slot: weight for weight in self._weights for slot in weight.slots}
        substitute(substitutes, self.passes, self._undo, owners, self._rounding.dtype)

    def _claimed_masters(self) -> Iterator[Master]:
        for weight in self._weights:
            master = weight.master()
            yield Master(weight.names[0], master, master, rounded=True)

    def _claimed_pieces(self) -> Iterator[Piece]:
        for weight in self._weights:
            yield weight.piece()

    def entrances(self) -> Iterable[nn.Module]:
        return [module for module in self._paths if next(module.parameters(), None) is not None]
