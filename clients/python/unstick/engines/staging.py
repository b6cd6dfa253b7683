"""The memory in which a rank's slices wait for the engine's loader."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from unstick._regions import Region, packed_strides
from unstick.engines.groups import Item
from unstick.engines.observer import only_shapes
from unstick.errors import WrongWeightsError
from unstick.layout import Box
from unstick.shard import Shard


def merged(boxes: Iterable[Box]) -> tuple[Box, ...]:
    """Fewer boxes with the same elements. Each that is given lies within one of them."""
    result = list(set(boxes))
    for axis in reversed(range(len(result[0].extent))):
        lines: dict[object, list[tuple[int, int]]] = {}
        for offset, extent in sorted(result, key=lambda box: box.offset[axis]):
            line = lines.setdefault(
                (offset[:axis], offset[axis + 1 :], extent[:axis], extent[axis + 1 :]), []
            )
            start, end = offset[axis], offset[axis] + extent[axis]
            if line and start <= line[-1][1]:
                start, earlier_end = line.pop()
                end = max(end, earlier_end)
            line.append((start, end))
        result = [
            Box((*key[0], start, *key[1]), (*key[2], end - start, *key[3]))  # type: ignore[index]
            for key, line in lines.items()
            for start, end in line
        ]
    largest = max(result, key=lambda box: math.prod(box.extent))
    return tuple(sorted(box for box in result if box == largest or box.overlap(largest) != box))


class Slice(NamedTuple):
    """A box of a run's tensor, and the region that it fills of the memory that it is fetched to."""

    tensor: str
    shape: tuple[int, ...]
    offset: tuple[int, ...]
    region: Region

    def shard(self, memory: torch.Tensor) -> Shard:
        _, start, extent, strides = self.region
        data = memory.as_strided(extent, strides, int(memory.storage_offset()) + start)
        return Shard(data, self.shape, offset=self.offset)


def slices_of(
    item: Item, box: Box, place: Region, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[Slice]:
    """What puts that box of an item in `place`, which has its extent. `shapes` has the run's."""
    strides = place.strides
    if item.saved.transposed:
        box, strides = box.transposed(), Box(strides, strides).transposed().extent
    for part in filter(None, (part.cut(box) for part in item.saved.parts)):
        start = sum(n * s for n, s in zip(part.target.within(box).offset, strides, strict=True))
        steps = (stride for n, stride in zip(part.target.extent, strides, strict=True) if n != 1)
        own = (
            packed_strides(part.source.extent)
            if part.reshapes
            else tuple(1 if n == 1 else next(steps) for n in part.source.extent)
        )
        region = Region(item.dtype, place.offset + start, part.source.extent, own)
        yield Slice(part.tensor, shapes[part.tensor], part.source.offset, region)


class PartlyStaged(torch.Tensor):
    """It has a checkpoint tensor's whole shape, which loaders expect, and only some of its values.

    A view that lies within what is staged is an ordinary tensor.
    """

    meta: torch.Tensor
    source: Item
    staged: Sequence[torch.Tensor]

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(
        item: Item,
        staged: Sequence[torch.Tensor],
        device: torch.device,
        meta: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """`meta` is a view of a whole tensor on the meta device."""
        if meta is None:
            if staged and staged[0].shape == item.shape:
                return staged[0]
            meta = torch.empty(item.shape, dtype=item.dtype, device="meta")
        elif not meta.numel():
            return torch.empty(meta.shape, dtype=meta.dtype, device=device)
        elif meta.dtype == item.dtype:
            region = Region.of(meta)
            bounds = region.bounds_in(item.shape)
            for box, data in zip(item.boxes, staged, strict=True):
                if box == bounds or box.overlap(bounds) == bounds:
                    _, start, shape, strides = region.moved_into(box, item.shape)
                    return data.as_strided(shape, strides, start)
        tensor: PartlyStaged = PartlyStaged._make_wrapper_subclass(
            PartlyStaged,
            meta.shape,
            meta.stride(),
            meta.storage_offset(),
            dtype=meta.dtype,
            device=device,
        )
        tensor.meta, tensor.source, tensor.staged = meta, item, staged
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,  # noqa: ANN401
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        # In inference mode, operations that are made of others arrive whole.
        if (
            torch.is_inference_mode_enabled()
            and (result := func.decompose(*args, **kwargs)) is not NotImplemented
        ):
            return result
        if func.is_view:
            this = args[0]
            views = func(this.meta, *args[1:], **kwargs)
            if isinstance(views, torch.Tensor):
                return PartlyStaged.of(this.source, this.staged, this.device, views)
            return [PartlyStaged.of(this.source, this.staged, this.device, view) for view in views]

        def shape_of(this: PartlyStaged) -> torch.Tensor:
            if not only_shapes(name):
                raise WrongWeightsError(
                    f"the engine read another part of tensor {this.source.name!r} "
                    "than in its dry run"
                )
            return torch.empty((), dtype=this.dtype, device=this.device).expand(this.shape)

        args, kwargs = tree_map_only(PartlyStaged, shape_of, (args, kwargs))
        return func(*args, **kwargs)
