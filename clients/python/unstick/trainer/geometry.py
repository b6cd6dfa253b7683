"""Where a rank's part of a tensor lies in the whole."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from unstick.layout import Box


class Cut(NamedTuple):
    """One mesh dimension's `torch.chunk` of a tensor dimension."""

    dim: int
    parts: int
    part: int
    after: int = 1
    """Into how many parts later mesh dimensions have cut `dim` first, as TP does under FSDP."""


def box_of(shape: Sequence[int], cuts: Sequence[Cut]) -> Box | None:
    """What is left by `cuts`, given in mesh order. None if that is not one box."""
    offset, extent = [0] * len(shape), list(shape)
    for dim in range(len(shape)):
        order: list[Cut] = []
        for cut in reversed([cut for cut in cuts if cut.dim == dim and cut.parts > 1]):
            made = [math.prod(c.parts for c in order[:at]) for at in range(len(order) + 1)]
            if cut.after not in made:
                return None
            order.insert(made.index(cut.after), cut)
        for cut in order:
            size = -(-extent[dim] // cut.parts)
            start = min(cut.part * size, extent[dim])
            offset[dim] += start
            extent[dim] = min(size, extent[dim] - start)
    return Box(tuple(offset), tuple(extent))


def boxes_of_range(shape: Sequence[int], start: int, count: int) -> Iterator[Box]:
    """Boxes that cover a range of the flattened tensor, in order. Each is itself a range."""
    strides = [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]
    while count:
        index = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
        dim = next(d for d, stride in enumerate(strides) if start % stride == 0 and stride <= count)
        rows = min(count // strides[dim], shape[dim] - index[dim])
        yield Box(tuple(index), (*[1] * dim, rows, *shape[dim + 1 :]))
        start += rows * strides[dim]
        count -= rows * strides[dim]
