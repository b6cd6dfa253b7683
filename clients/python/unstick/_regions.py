"""Strided regions of a storage, which outlive the tensors that showed them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from unstick.layout import Box


def storage_of(tensor: torch.Tensor) -> StorageWeakRef:
    """Keeps no memory alive, and is never equal to that of a later storage."""
    return StorageWeakRef(tensor.untyped_storage())  # type: ignore[no-untyped-call]


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


class Region(NamedTuple):
    """The offset and strides count elements."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor) -> "Region":
        offset = int(tensor.storage_offset())
        return Region(tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> range:
        """From its first byte to its last."""
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        end = self.offset + reach + 1 if self.elements else self.offset
        return range(self.offset * self.dtype.itemsize, end * self.dtype.itemsize)

    @property
    def is_dense(self) -> bool:
        return len(self.span) == self.elements * self.dtype.itemsize

    @property
    def is_packed(self) -> bool:
        """Dense, and in row-major order."""
        steps = zip(self.shape, self.strides, packed_strides(self.shape), strict=True)
        return all(n == 1 or stride == packed for n, stride, packed in steps)

    def spans(self, other: "Region") -> bool:
        return self.span.start <= other.span.start and other.span.stop <= self.span.stop

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        """This region of the storage of `tensor`."""
        storage = tensor.untyped_storage()
        if self.span.stop > storage.nbytes():  # set_ would grow it.
            raise ValueError("the storage has shrunk")
        empty = torch.empty(0, dtype=self.dtype, device=tensor.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)

    def corner(self, elements: int) -> "Region":
        """At most so many of its first elements."""
        shape: list[int] = []
        for extent in reversed(self.shape):
            shape.insert(0, min(extent, max(elements // math.prod(shape), 1)))
        return self._replace(shape=tuple(shape))

    def _steps_in(self, shape: Sequence[int]) -> tuple[Box, list[tuple[int, int] | None]] | None:
        """Its bounds in a packed tensor, and for each dimension, which it steps along and how far.

        None if a dimension runs on from one row into the next.
        """
        whole = packed_strides(shape)
        offset = tuple(self.offset // stride % n for n, stride in zip(shape, whole, strict=True))
        extent, steps = [1] * len(shape), list[tuple[int, int] | None]()
        for n, stride in zip(self.shape, self.strides, strict=True):
            if n == 1 or stride == 0:
                steps.append(None)
                continue
            axis = next(d for d, one in enumerate(whole) if one <= stride and shape[d] > 1)
            step, rest = divmod(stride, whole[axis])
            extent[axis] += (n - 1) * step
            if rest or offset[axis] + extent[axis] > shape[axis]:
                return None
            steps.append((axis, step))
        return Box(offset, tuple(extent)), steps

    def place_in(self, shape: Sequence[int]) -> tuple[Box, list[int | None]] | None:
        """If it is exactly a box of a packed tensor: that, and the axis of each dimension."""
        if (found := self._steps_in(shape)) is None:
            return None
        box, axes = found[0], [step and step[0] for step in found[1]]
        pairs = zip(self.shape, axes, strict=True)
        return (
            (box, axes) if all(n == (1 if d is None else box.extent[d]) for n, d in pairs) else None
        )

    def bounds_in(self, shape: Sequence[int]) -> Box:
        """A box of a packed tensor that holds it. It must not be empty."""
        if (found := self._steps_in(shape)) is not None:
            return found[0]
        row = math.prod(shape[1:]) * self.dtype.itemsize
        first, last = self.span.start // row, (self.span.stop - 1) // row
        return Box((first, *(0 for _ in shape[1:])), (last - first + 1, *shape[1:]))

    def moved_into(self, box: Box, shape: Sequence[int]) -> "Region":
        """From a packed tensor to a packed copy of a box that holds its `bounds_in`."""
        if (found := self._steps_in(shape)) is None:  # Then the box has whole rows.
            return self._replace(offset=self.offset - box.offset[0] * math.prod(shape[1:]))
        packed = packed_strides(box.extent)
        offset = sum(n * s for n, s in zip(found[0].within(box).offset, packed, strict=True))
        strides = (
            min(stride, 1) if step is None else packed[step[0]] * step[1]
            for stride, step in zip(self.strides, found[1], strict=True)
        )
        return Region(self.dtype, offset, self.shape, tuple(strides))
