"""What the set-ups of a PyTorch model share: names, buffers, and noticing changed masters."""

import abc
import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from unstick.errors import RefusedError
from unstick.trainer.geometry import Cut, box_of
from unstick.trainer.marks import bytes_of, mark_of_values, sample_of
from unstick.trainer.passes import Passes
from unstick.trainer.pieces import Piece, Rounding, Setup, matches, some, without_wrappers
from unstick.trainer.substitution import Slot

MARKER = -1.75 * 2.0**15
"""A value of both bf16 and fp16 that no tensor of masters is filled with, for probes."""


class Master(NamedTuple):
    name: str
    parameter: torch.Tensor
    """What an optimizer holds."""
    local: torch.Tensor
    """This rank's memory behind it."""
    rounded: bool = False


@torch.no_grad()
def mark_of(masters: Sequence[Master]) -> object:
    """Includes a sample of values, since `dcp.load` fires no hook and moves no counter."""
    identities = [(id(m.parameter), m.parameter._version, m.local.data_ptr()) for m in masters]
    return identities, bytes_of(sample_of(master.local) for master in masters)


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def forward_buffer(
    master: torch.Tensor, dtype: torch.dtype, old: torch.Tensor | None = None
) -> torch.Tensor:
    """Memory that lives where `master` does. It is `old` if that still fits."""
    if old is not None and (old.device, old.shape) == (master.device, master.shape):
        return old
    pinned = master.is_cpu and torch.cuda.is_initialized() and master.is_pinned()  # type: ignore[no-untyped-call]
    with torch.inference_mode(False):
        return torch.zeros(master.shape, dtype=dtype, device=master.device, pin_memory=pinned)


def piece_of(
    names: tuple[str, ...], tensor: torch.Tensor, forward: torch.Tensor | None = None
) -> Piece:
    """For a whole tensor or a DTensor. `forward` may have padding at its end."""
    local = local_of(tensor).detach()
    offset = None
    if isinstance(tensor, DTensor) and local.numel():
        offset = _offset_of(names[0], tensor)
    if forward is not None:
        forward = forward.view(-1)[: local.numel()].view(local.shape)
    return Piece(names, tuple(tensor.shape), local, forward, offset)


def _offset_of(name: str, tensor: DTensor) -> tuple[int, ...]:
    mesh, box = tensor.device_mesh, None
    placements: Sequence[Any] = tensor.placements
    if all(placement.is_replicate() or hasattr(placement, "dim") for placement in placements):
        cuts = [
            Cut(p.dim, mesh.size(at), mesh.get_local_rank(at), int(getattr(p, "split_factor", 1)))
            for at, p in enumerate(placements)
            if not p.is_replicate()
        ]
        box = box_of(tensor.shape, cuts)
    if box is None or box.extent != tuple(local_of(tensor).shape):
        raise RefusedError(
            f"{name} is placed as {placements}, which is not one box of the tensor for each rank"
        )
    return box.offset


def require(what: object, *attributes: str) -> None:
    """FSDP has no public way to be given its low-precision weights."""
    if missing := [name for name in attributes if not hasattr(what, name)]:
        raise unsupported_release(f"its {type(what).__name__} has no {some(missing)}")


def unsupported_release(because: str) -> RefusedError:
    return RefusedError(
        f"attach cannot serve PyTorch {torch.__version__}: {because}. "
        "It is tested with 2.11 and 2.16"
    )


@dataclass(frozen=True)
class Treatment:
    """How a model's tensors are taken, where that is not simply as they are named and typed."""

    rename: Callable[[str], str] = str
    adapted: Collection[str] = ()
    """Weights that get forward memory of their own even if they are 16-bit."""
    left_alone: Collection[nn.Module] = ()


class ModelSetup(Setup):
    """A subclass claims the parameters that it serves. The rest travel as they are.

    With no `rounding` it serves none, and only tells where they are.
    """

    def __init__(
        self,
        model: nn.Module,
        rounding: Rounding | None,
        keep: Sequence[str],
        treatment: Treatment,
        *,
        first_rank: bool,
    ) -> None:
        self.model, self.passes = model, Passes()
        self._rounding, self._keep, self._first_rank = rounding, keep, first_rank
        self._treatment = treatment
        self._undo = contextlib.ExitStack()
        self._claimed: set[Slot] = set()
        self._paths: dict[nn.Module, list[tuple[int, str]]] = {}
        for order, (path, module) in enumerate(model.named_modules(remove_duplicate=False)):
            self._paths.setdefault(module, []).append((order, f"{path}." if path else ""))
        self._unclaimed: list[tuple[Slot, tuple[str, ...]]] = []
        self._buffers: list[tuple[Slot, tuple[str, ...]]] = []

    @abc.abstractmethod
    def _claim(self) -> None:
        """Points the forward pass at 16-bit memory of ours. `_undo` gets the way back."""

    @abc.abstractmethod
    def _claimed_masters(self) -> Iterable[Master]: ...

    @abc.abstractmethod
    def _claimed_pieces(self) -> Iterable[Piece]: ...

    @abc.abstractmethod
    def entrances(self) -> Iterable[nn.Module]:
        """The modules at which a forward pass may begin."""

    def install(self) -> None:
        self._claim()
        for slots in self._tied_slots("_parameters"):
            if self._claimed.isdisjoint(slots):
                self._unclaimed.append((slots[0], self._names(slots)))
        for slots in self._tied_slots("_buffers"):
            if saved := [
                (m, name) for m, name in slots if name not in m._non_persistent_buffers_set
            ]:
                self._buffers.append((saved[0], self._names(saved)))

    def probe(self) -> None:
        """Collective. Refuses a PyTorch whose forward pass would not read our memory."""

    def remove(self) -> None:
        self._undo.close()

    def masters(self) -> list[Master]:
        masters = list(self._claimed_masters())
        for slot, names in self._unclaimed:
            parameter = parameter_in(slot)
            masters.append(Master(names[0], parameter, local_of(parameter)))
        return masters

    def parameters(self) -> list[tuple[str, torch.Tensor]]:
        """What the optimizers should hold."""
        return [(master.name, master.parameter) for master in self.masters()]

    def parameter_pieces(self) -> list[Piece]:
        """In the order of `masters`."""
        pieces = list(self._claimed_pieces())
        for piece in pieces:
            narrow = piece.master.dtype != torch.float32
            if narrow and piece.forward is not None and piece.name not in self._treatment.adapted:
                raise RefusedError(f"{piece.name} has become {piece.master.dtype} since attach")
        return pieces + [piece_of(names, parameter_in(slot)) for slot, names in self._unclaimed]

    def pieces(self) -> list[Piece]:
        pieces = self.parameter_pieces()
        device = pieces[0].master.device
        for (module, attribute), names in self._buffers:
            buffer = getattr(module, attribute)
            # Replicas of a buffer may drift apart, and DDP too lets rank 0's stand for all.
            if self._first_rank or isinstance(buffer, DTensor):
                # A copy, since the trainer may update it while it is being published.
                pieces.append(piece_of(names, buffer.detach().to(device, copy=True)))
        return pieces

    def mark(self) -> object:
        return mark_of(self.masters())

    def unrounded_mark(self) -> object:
        kept = (master.local for master in self.masters() if not master.rounded)
        buffers = (local_of(getattr(*slot)) for slot, _ in self._buffers)
        return mark_of_values([*kept, *buffers])

    def _tied_slots(self, registry: str) -> Iterator[list[Slot]]:
        """The slots of each tensor in the modules' `_parameters` or `_buffers`."""
        slots: dict[int, list[Slot]] = {}
        for module in self._paths:
            if module in self._treatment.left_alone:
                continue
            for attribute, tensor in getattr(module, registry).items():
                if tensor is not None:
                    slots.setdefault(id(tensor), []).append((module, attribute))
        return iter(slots.values())

    def _names(self, slots: Iterable[Slot]) -> tuple[str, ...]:
        found = sorted((order, path + name) for m, name in slots for order, path in self._paths[m])
        return tuple({self._treatment.rename(without_wrappers(name)): None for _, name in found})

    def _is_adapted(self, names: Sequence[str], stored: torch.dtype) -> bool:
        """Whether it is a 16-bit base weight, for which we supply the merge."""
        served = self._rounding and self._rounding.dtype
        return stored == served and any(name in self._treatment.adapted for name in names)

    def _is_cast(self, names: Sequence[str], stored: torch.dtype, used: torch.dtype | None) -> bool:
        """Whether FSDP's policy asks for a 16-bit copy of these, which we then supply."""
        if self._rounding is None or used in (None, stored) or not stored.is_floating_point:
            return False
        mode, served = self._rounding.mode, self._rounding.dtype
        if (stored, used) != (torch.float32, served):
            advice = ' (mode="fp16" serves float16)' if used == torch.float16 != served else ""
            raise RefusedError(
                f"FSDP casts {some(names)} from {stored} to {used}, but in mode {mode} attach "
                f"serves only float32 masters as {str(served).removeprefix('torch.')}{advice}"
            )
        if kept := [name for name in names if matches([name], self._keep)]:
            raise RefusedError(
                f"keep matches {some(kept)}, but FSDP's policy casts it to {served}, so trainer "
                "and engines would differ. Shard its module by itself, with a float32 policy"
            )
        return True


def parameter_in(slot: Slot) -> torch.Tensor:
    module, attribute = slot
    parameter = module._parameters[attribute]
    assert parameter is not None
    return parameter
