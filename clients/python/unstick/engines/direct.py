"""Fetches tensors straight into an engine's parameters, where its loader would only copy them.

A layer may have hundreds of experts. Following the loader through each costs more than the copy.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from unstick._regions import Region
from unstick.engines.engine import Engine
from unstick.engines.groups import Item
from unstick.engines.provenance import Piece, Provenance
from unstick.engines.staging import Slice, slices_of
from unstick.layout import Box


class Placement(NamedTuple):
    """A box of the checkpoint's tensor `name`, and the region of a parameter that it goes to."""

    name: str
    region: Region
    slices: list[Slice]


class DirectParameter(NamedTuple):
    """A parameter as the rehearsal saw it, and all that goes into it."""

    layout: Region
    placements: list[Placement]


def find_direct_parameters(
    engine: Engine,
    provenance: Provenance,
    items: Iterable[Item],
    shapes: Mapping[str, tuple[int, ...]],
) -> dict[str, DirectParameter]:
    """During a rehearsal: the parameters that get plain copies of tensors that go nowhere else."""
    by_name = {item.name: item for item in items}
    computed = provenance.consumed | provenance.still_derived() | provenance.measured
    direct = {}
    for holder, tensor in engine.tensors().items():
        contents, layout = provenance.of(tensor), Region.of(tensor)
        if not contents.pieces or layout.offset or not engine.takes_directly(holder):
            continue
        sources: dict[str, set[Region | None]] = {}
        for piece in contents.pieces:
            sources.setdefault(piece.name, set()).add(piece.expected.source)
        if (
            computed.isdisjoint(sources)
            and all(provenance.reads[name] == regions for name, regions in sources.items())
            and contents.written == {piece.region for piece in contents.pieces}
        ):
            placements = [
                _placement(piece, by_name[piece.name], shapes) for piece in contents.pieces
            ]
            if None not in placements:
                direct[holder] = DirectParameter(layout, list(filter(None, placements)))
    return direct


def box_of(piece: Piece, shape: tuple[int, ...]) -> tuple[Box, Region] | None:
    """If a rehearsal's piece is a box of its tensor: that, and its region with the box's axes."""
    source, target = piece.expected.source, piece.region
    if source is None or (found := source.place_in(shape)) is None:
        return None
    box, axes = found
    strides = dict(zip(axes, target.strides, strict=True))
    return box, target._replace(
        shape=box.extent, strides=tuple(strides.get(d, 1) for d in range(len(box.extent)))
    )


def _placement(piece: Piece, item: Item, shapes: Mapping[str, tuple[int, ...]]) -> Placement | None:
    source, target = piece.expected.source, piece.region
    if (
        source is None
        or not source.dtype == target.dtype == item.dtype
        or any(part.reshapes for part in item.saved.parts)
        or (found := box_of(piece, item.shape)) is None
    ):
        return None
    box, place = found
    slices = list(slices_of(item, box, place, shapes))
    # A GPU would copy a transposed one element by element.
    return (
        Placement(item.name, target, slices)
        if all(one.region.strides[-1:] == (1,) for one in slices)
        else None
    )


def has_layout(tensor: torch.Tensor, parameter: DirectParameter) -> bool:
    return Region.of(tensor)._replace(offset=0) == parameter.layout
