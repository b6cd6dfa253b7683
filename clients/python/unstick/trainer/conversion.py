"""Finds a checkpoint layout by watching a conversion of tensors that have no values."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unstick._regions import Region, packed_strides, storage_of
from unstick.layout import Box, Part, SavedTensor

Convert = Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]]


class NoLayoutError(Exception):
    """The conversion does more than move boxes."""


class _Block(NamedTuple):
    """Elements of the input `name`, as a region of it, and the corner at which they lie now."""

    name: str
    region: Region
    corner: tuple[int, ...]


class _Contents(NamedTuple):
    shape: tuple[int, ...]
    blocks: list[_Block]


class _Tracer(TorchDispatchMode):
    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._storages = {
            storage_of(tensor): _Contents(
                tuple(tensor.shape), [_Block(name, Region.of(tensor), (0,) * tensor.dim())]
            )
            for name, tensor in inputs.items()
        }

    def __torch_dispatch__(
        self,
        func: Any,  # noqa: ANN401
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if func._schema.is_mutable:
            raise NoLayoutError(f"it writes with {name}")
        result = func(*args, **kwargs)
        if name in ("clone", "cat", "stack"):
            if not result.is_contiguous():
                raise NoLayoutError("it makes a copy that is not contiguous")
            parts = [args[0]] if name == "clone" else args[0]
            dimension = args[1] if len(args) > 1 else kwargs.get("dim", 0)
            if name == "stack":
                parts = [part.unsqueeze(dimension) for part in parts]
            blocks = list(self._side_by_side(parts, dimension))
            self._storages[storage_of(result)] = _Contents(tuple(result.shape), blocks)
        return result

    def _side_by_side(self, parts: Sequence[torch.Tensor], dimension: int) -> Iterator[_Block]:
        start = 0
        for part in parts:
            for block in self.blocks_of(part):
                corner = list(block.corner)
                if start:
                    corner[dimension] += start
                yield block._replace(corner=tuple(corner))
            start += part.shape[dimension] if part.dim() else 0

    def blocks_of(self, view: torch.Tensor) -> list[_Block]:
        if (contents := self._storages.get(storage_of(view))) is None:
            raise NoLayoutError("it computes new values")
        region = Region.of(view)
        if (place := region.place_in(contents.shape)) is None:
            (first, *others), shape = contents.blocks, region.shape
            if others or not (view.is_contiguous() and first.region.is_packed):
                raise NoLayoutError("it interleaves")
            offset = first.region.offset + region.offset
            return [
                _Block(
                    first.name,
                    Region(view.dtype, offset, shape, packed_strides(shape)),
                    (0,) * len(shape),
                )
            ]
        box, axes = place
        blocks = []
        for name, source, corner in contents.blocks:
            if (shared := Box(corner, source.shape).overlap(box)) is not None:
                skipped = shared.within(Box(corner, source.shape)).offset
                offset = source.offset + sum(
                    n * s for n, s in zip(skipped, source.strides, strict=True)
                )
                columns = (shared.extent, source.strides, shared.within(box).offset)
                shape, strides, at = (
                    tuple(default if axis is None else column[axis] for axis in axes)
                    for column, default in zip(columns, (1, 1, 0), strict=True)
                )
                blocks.append(_Block(name, Region(view.dtype, offset, shape, strides), at))
        return blocks


def _saved(
    name: str, shape: tuple[int, ...], blocks: list[_Block], shapes: Mapping[str, tuple[int, ...]]
) -> SavedTensor:
    for transposed in (False, True)[: 1 + (len(shape) > 1)]:
        parts = []
        for source, region, corner in blocks:
            target = Box(corner, region.shape)
            if transposed:
                target = target.transposed()
                region = region._replace(
                    shape=target.extent, strides=Box(corner, region.strides).transposed().extent
                )
            box, axes = region.place_in(shapes[source]) or (None, [])
            order = [axis for axis in axes if axis is not None]
            if box is not None and order == sorted(order):
                parts.append(Part(source, box, target))
            elif (
                region.is_packed
                and not transposed
                and region.elements == math.prod(shapes[source]) == math.prod(shape)
            ):
                parts.append(Part(source, Box.whole(shapes[source]), target))
        if len(parts) == len(blocks):
            filled = Box.whole(shape).transposed().extent if transposed else shape
            return SavedTensor(name, filled, tuple(parts), transposed=transposed)
    raise NoLayoutError(f"it interleaves {name}")


def trace(convert: Convert, shapes: Mapping[str, tuple[int, ...]]) -> list[SavedTensor]:
    """What `convert` makes of tensors with these names and shapes, none of which is empty."""
    inputs = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    with torch.inference_mode(False), _Tracer(inputs) as tracer:
        outputs = convert(dict(inputs))
    layout = [
        _saved(name, tuple(one.shape), tracer.blocks_of(one), shapes)
        for name, one in outputs.items()
    ]
    counts = {name: math.prod(shape) for name, shape in shapes.items()}
    for part in (part for saved in layout for part in saved.parts):
        counts[part.tensor] -= math.prod(part.source.extent)
    if uneven := [name for name, left in counts.items() if left]:
        raise NoLayoutError(f"it drops or repeats some of {uneven[0]}")
    return layout
