"""A run's tensors as its checkpoint has them, which is how files and engines get them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from unstick.errors import RefusedError
from unstick.v1 import model_pb2


class Box(NamedTuple):
    offset: tuple[int, ...]
    extent: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> "Box":
        return Box((0,) * len(shape), tuple(shape))

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(o, o + e) for o, e in zip(*self, strict=True))

    def overlap(self, other: "Box") -> "Box | None":
        pairs = list(zip(self.slices, other.slices, strict=True))
        offset = tuple(max(a.start, b.start) for a, b in pairs)
        extent = tuple(min(a.stop, b.stop) - max(a.start, b.start) for a, b in pairs)
        return Box(offset, extent) if all(n > 0 for n in extent) else None

    def within(self, outer: "Box") -> "Box":
        """Counted from the corner of `outer`."""
        return Box(
            tuple(a - b for a, b in zip(self.offset, outer.offset, strict=True)), self.extent
        )

    def transposed(self) -> "Box":
        return Box(_swapped(self.offset), _swapped(self.extent))


class Part(NamedTuple):
    """A box of the run's `tensor`, and the box of a saved tensor that it fills.

    Their extents are the same apart from those of 1, unless the part is all of a saved tensor
    that is not transposed. Then only the number of elements must be.
    """

    tensor: str
    source: Box
    target: Box

    @property
    def reshapes(self) -> bool:
        return [n for n in self.source.extent if n != 1] != [
            n for n in self.target.extent if n != 1
        ]

    def cut(self, box: Box) -> "Part | None":
        """What it puts in that box of the saved tensor."""
        target = self.target.overlap(box)
        if target is None or target == self.target:
            return target and self
        steps = zip(*target.within(self.target), self.target.extent, strict=True)
        cuts = iter((start, count) for start, count, whole in steps if whole != 1)
        mine = [next(cuts) if n != 1 else (0, 1) for n in self.source.extent]
        offset = tuple(o + start for o, (start, _) in zip(self.source.offset, mine, strict=True))
        return Part(self.tensor, Box(offset, tuple(count for _, count in mine)), target)


@dataclass(frozen=True)
class SavedTensor:
    """One tensor of a checkpoint.

    Args:
        name, aliases: Its name there, and the other names of a tie.
        shape: What the `parts` fill, each element once.
        transposed: Whether the last two dimensions are swapped after that.
    """

    name: str
    shape: tuple[int, ...]
    parts: tuple[Part, ...]
    aliases: tuple[str, ...] = ()
    transposed: bool = False

    @staticmethod
    def unchanged(name: str, shape: Sequence[int], aliases: Iterable[str] = ()) -> "SavedTensor":
        whole = Box.whole(shape)
        return SavedTensor(name, tuple(shape), (Part(name, whole, whole),), tuple(aliases))

    @property
    def final_shape(self) -> tuple[int, ...]:
        return _swapped(self.shape) if self.transposed else self.shape


def _swapped(numbers: tuple[int, ...]) -> tuple[int, ...]:
    return (*numbers[:-2], numbers[-1], numbers[-2])


def completed(layout: Sequence[SavedTensor], run: Iterable[SavedTensor]) -> list[SavedTensor]:
    """All of a checkpoint. `run` has each of the run's tensors, unchanged."""
    used = {part.tensor for saved in layout for part in saved.parts}
    return [*layout, *(one for one in run if used.isdisjoint((one.name, *one.aliases)))]


def layout_message(layout: Iterable[SavedTensor]) -> model_pb2.CheckpointLayout:
    message = model_pb2.CheckpointLayout()
    try:
        for saved in layout:
            added = message.tensors.add(
                name=saved.name,
                aliases=saved.aliases,
                shape=saved.shape,
                transposed=saved.transposed,
            )
            for tensor, source, target in saved.parts:
                boxes = (
                    model_pb2.Box(offset=offset, extent=extent)
                    for offset, extent in (source, target)
                )
                added.parts.add(tensor=tensor, source=next(boxes), target=next(boxes))
    except (AttributeError, TypeError, ValueError) as error:
        raise RefusedError(
            f"layout must be a list of unstick.layout.SavedTensor: {error}"
        ) from None
    return message


def layout_of(message: model_pb2.CheckpointLayout) -> list[SavedTensor]:
    def box(message: model_pb2.Box) -> Box:
        return Box(tuple(message.offset), tuple(message.extent))

    return [
        SavedTensor(
            saved.name,
            tuple(saved.shape),
            tuple(Part(part.tensor, box(part.source), box(part.target)) for part in saved.parts),
            tuple(saved.aliases),
            saved.transposed,
        )
        for saved in message.tensors
    ]
