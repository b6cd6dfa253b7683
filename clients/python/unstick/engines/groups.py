"""Which tensors are staged together, and under which names the engine gets them."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from unstick.layout import Box, SavedTensor, completed
from unstick.records import TensorInfo


class Item(NamedTuple):
    """A tensor of the checkpoint."""

    saved: SavedTensor
    dtype: torch.dtype
    engine_names: tuple[str, ...]
    """A tie has several, since engines differ in which they take."""
    boxes: tuple[Box, ...]
    """What this rank takes of it."""

    @property
    def name(self) -> str:
        return self.saved.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self.saved.final_shape

    def empty(self, box: Box, device: torch.device | str) -> torch.Tensor:
        """For one of its boxes, with the rows as the run has them, as they are fetched."""
        if self.saved.transposed:
            return torch.empty(box.transposed().extent, dtype=self.dtype, device=device).mT
        return torch.empty(box.extent, dtype=self.dtype, device=device)

    @property
    def bytes(self) -> int:
        return sum(math.prod(box.extent) for box in self.boxes) * self.dtype.itemsize


def items_of(
    manifest: Sequence[TensorInfo], layout: Sequence[SavedTensor], names: Mapping[str, str | None]
) -> list[Item]:
    """`names` has those that differ in the engine, and None for those to skip."""
    dtypes = {name: t.served_dtype for t in manifest for name in (t.name, *t.aliases)}
    items = []
    for saved in completed(
        layout, (SavedTensor.unchanged(t.name, t.shape, t.aliases) for t in manifest)
    ):
        mapped = (names.get(name, name) for name in (saved.name, *saved.aliases))
        if kept := tuple(dict.fromkeys(name for name in mapped if name is not None)):
            dtype = getattr(torch, dtypes[saved.parts[0].tensor])
            items.append(Item(saved, dtype, kept, (Box.whole(saved.final_shape),)))
    return items


def _layer(item: Item) -> list[str]:
    """The name up to its last number, so a block or an expert, or else up to its module."""
    name = item.engine_names[0]
    numbered = re.match(r"(.*\.)?\d+(?=\.)", name)
    return [
        part.zfill(9) for part in (numbered[0] if numbered else name.rpartition(".")[0]).split(".")
    ]


def groups_of(items: Iterable[Item], budget: int) -> list[list[Item]]:
    """Whole layers, up to `budget` bytes: engines keep a layer's tensors until it is whole."""
    groups: list[list[Item]] = []
    room = -1
    for _, members in itertools.groupby(sorted(items, key=_layer), _layer):
        layer = list(members)
        size = sum(item.bytes for item in layer)
        if size > room:
            groups.append([])
            room = budget
        groups[-1] += layer
        room -= size
    return groups
