"""A rank's weights, in the one form that every training set-up is reduced to."""

import abc
import fnmatch
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from unstick.kernels import round_into
from unstick.layout import Box
from unstick.records import Format, Mode
from unstick.shard import Shard
from unstick.trainer.geometry import boxes_of_range

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def without_wrappers(name: str) -> str:
    *path, leaf = name.split(".")
    return ".".join([*(part for part in path if part not in _WRAPPERS), leaf])


def matches(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for name in names for pattern in patterns)


def pattern_for(name: str) -> str:
    return re.sub(r"[*?[]", r"[\g<0>]", name)


def some(names: Iterable[str]) -> str:
    """For messages."""
    listed = list(dict.fromkeys(names))
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


@dataclass(frozen=True, eq=False)
class Piece:
    """A box (`offset`) or flat range (`start`) of a tensor.

    `names` are all the names of a tie, in the model's order. `forward` is the 16-bit memory that
    the forward pass reads, or None if it reads `master`, which then travels unrounded.
    """

    names: tuple[str, ...]
    shape: tuple[int, ...]
    master: torch.Tensor
    forward: torch.Tensor | None = None
    offset: tuple[int, ...] | None = None
    start: int = 0

    @property
    def name(self) -> str:
        """The name that feeds the rounding."""
        return max(self.names, key=str.encode)

    @property
    def is_whole(self) -> bool:
        return self.master.numel() == math.prod(self.shape)

    @property
    def served(self) -> torch.Tensor:
        return self.master if self.forward is None else self.forward

    def shard(self, data: torch.Tensor) -> Shard:
        if self.offset is None:
            return Shard(data, self.shape, start=self.start)
        return Shard(data, self.shape, offset=self.offset)

    def boxes(self, data: torch.Tensor) -> Iterator[tuple[Box, torch.Tensor]]:
        """Views of `data`, which is laid out as `master` is, and where each lies in the tensor."""
        if not data.numel():
            return
        if self.offset is not None or not self.shape:
            yield Box(self.offset or (), tuple(data.shape[: len(self.shape)])), data
            return
        boxes = list(boxes_of_range(self.shape, self.start, data.numel()))
        parts = torch.split(data.reshape(-1), [math.prod(box.extent) for box in boxes])
        for box, part in zip(boxes, parts, strict=True):
            yield box, part.view(box.extent)

    def place_in(self, whole: torch.Tensor) -> torch.Tensor:
        if self.offset is None:
            return whole.view(-1).narrow(0, self.start, self.master.numel()).view(self.master.shape)
        ranges = zip(self.offset, self.master.shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in ranges)]


class Setup(abc.ABC):
    """How one kind of trainer holds its weights."""

    derives_together = False
    """Whether `derive` is collective."""

    @abc.abstractmethod
    def pieces(self) -> list[Piece]:
        """Views of the memory in use now. Holding on to them would defeat offloading."""

    @abc.abstractmethod
    def mark(self) -> object:
        """A cheap value that changes when the masters do."""

    @abc.abstractmethod
    def unrounded_mark(self) -> object:
        """One that changes with the values of the tensors that travel as they are."""

    def release(self) -> None:  # noqa: B027
        """Drops whatever copies the trainer has made of the forward weights."""

    def derive(self) -> None:  # noqa: B027
        """Makes what follows from the parameters, before `pieces` are rounded."""

    def begin_pass(self) -> None:  # noqa: B027
        """The forward weights are ready, and a forward pass is about to read them."""

    def end_pass(self, step: int) -> None:  # noqa: B027
        """Puts the bits of `step` back, if `begin_pass` has replaced them."""


def masters_of(pieces: Iterable[Piece]) -> dict[str, list[Shard]]:
    shards: dict[str, list[Shard]] = {}
    for piece in pieces:
        shards.setdefault(piece.name, []).append(piece.shard(piece.master))
    return shards


def forward_of(pieces: Iterable[Piece]) -> dict[str, list[Shard]]:
    shards: dict[str, list[Shard]] = {}
    for piece in pieces:
        if piece.forward is not None:
            shards.setdefault(piece.name, []).append(piece.shard(piece.forward))
    return shards


@dataclass(frozen=True)
class Rounding:
    seed: int = 0
    mode: Mode = "stochastic"
    redraw_every: int = 1
    format: Format = "bf16"
    exponents: dict[str, int] = field(default_factory=dict)
    """Of the fp8 tensors. The bridge settles them in place, by its first step."""

    @property
    def dtype(self) -> torch.dtype:
        """Of the forward weights."""
        return torch.float16 if self.mode == "fp16" else torch.bfloat16

    def fill(self, pieces: Iterable[Piece], step: int) -> None:
        """Makes the forward weights in this process."""
        for piece in pieces:
            if piece.forward is not None and piece.master.numel():
                exponent = self.exponents.get(piece.name)
                round_into(
                    piece.forward,
                    piece.shard(piece.master),
                    name=piece.name,
                    step=step,
                    seed=self.seed,
                    mode=self.mode,
                    redraw_every=self.redraw_every,
                    format="bf16" if exponent is None else "fp8",
                    exponent=exponent,
                )
