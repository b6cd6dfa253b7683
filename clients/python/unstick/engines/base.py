"""Describes the model beneath an adapter, for the coordinator to compare with the trainer's.

A rank has only slices. Their digests add up to a whole tensor's, so no weights move.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

import torch

from unstick._regions import Region, packed_strides
from unstick.engines.direct import box_of
from unstick.engines.engine import Engine
from unstick.engines.groups import Item, groups_of
from unstick.engines.provenance import Piece
from unstick.engines.read_back import ChangeDetector
from unstick.engines.rehearsal import dry_run, gaps_of, targets_of
from unstick.errors import RefusedError
from unstick.kernels import digest
from unstick.layout import Box, SavedTensor
from unstick.shard import Shard
from unstick.v1.engines_pb2 import BaseSlice

BASE_FILE = "unstick_base.json"


class Base:
    """The engine's parameters as they are now, which must stay so while an adapter is served."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._detector = engine, ChangeDetector.of_parameters(engine)
        self.matches: set[str] = set()
        """Those of the coordinator's for which the engine was described in this state."""

    def equals(self, other: "Base") -> bool:
        return self._detector.slices == other._detector.slices

    def verify(self, *, in_full: bool) -> None:
        self._detector.verify(
            self._engine, "no longer holds its adapter's base in", in_full=in_full
        )


class _Recorded(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Copy(NamedTuple):
    """A piece that the dry run saw go into the engine's `holder`, which had that `layout`."""

    piece: Piece
    holder: str
    layout: Region
    rearranged: bool


def describe_base(engine: Engine, record: bytes, group_bytes: int) -> list[BaseSlice]:
    """Each slice of the `record`'s tensors, and each parameter beyond them."""
    recorded = _parse(record)
    groups = groups_of(_items(engine, recorded), group_bytes)
    with dry_run(engine, groups) as (provenance, _):
        taken, (empty, partial) = targets_of(engine, provenance), gaps_of(engine, provenance)
        copies = [
            _Copy(piece, holder, layout, piece.name in contents.derived or engine.may_move(holder))
            for holder, tensor in engine.tensors().items()
            for contents, layout in [(provenance.of(tensor), Region.of(tensor))]
            for piece in contents.pieces
            if layout.spans(piece.region)
        ]
    live = engine.tensors()
    slices = [_slice_of(engine, copy, live, recorded[copy.piece.name]) for copy in copies]
    # A quantized engine has other tensors in the place of the trainer's.
    if any(engine.may_repack(name) for name, _ in engine.model.named_parameters()):
        present = set(recorded)
    else:
        present = set(taken)
        slices += [BaseSlice(extra_parameter=name) for name in empty + partial]
    return slices + [BaseSlice(tensor=n) for n in present - {copy.piece.name for copy in copies}]


def _parse(record: bytes) -> dict[str, _Recorded]:
    try:
        return {
            name: _Recorded(tuple(entry["shape"]), getattr(torch, entry["dtype"]))
            for name, entry in json.loads(record)["tensors"].items()
        }
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise RefusedError(f"the run's {BASE_FILE} cannot be read: {error!r}") from None


def _items(engine: Engine, recorded: dict[str, _Recorded]) -> Iterator[Item]:
    """In the engine's own dtype, so that its loader makes plain copies."""
    dtypes = {one.dtype for one in engine.model.parameters() if one.is_floating_point()}
    own = min((one for one in dtypes if one.itemsize > 1), key=lambda one: one.itemsize)
    for name, (shape, dtype) in recorded.items():
        offered = own if dtype.is_floating_point and dtype.itemsize > 1 else dtype
        yield Item(SavedTensor.unchanged(name, shape), offered, (name,), (Box.whole(shape),))


def _slice_of(
    engine: Engine, copy: _Copy, live: dict[str, torch.Tensor], recorded: _Recorded
) -> BaseSlice:
    """It has no digest if the slice cannot be found again."""
    found, tensor = box_of(copy.piece, recorded.shape), live.get(copy.holder)
    if (
        found is None
        or tensor is None
        or engine.may_repack(copy.holder)
        or Region.of(tensor)._replace(offset=0) != copy.layout._replace(offset=0)
    ):
        return BaseSlice(tensor=copy.piece.name)
    box, place = found
    start = place.offset - copy.layout.offset + int(tensor.storage_offset())
    # An engine in bf16 has the base of a trainer that has only widened it.
    values = place._replace(offset=start).view(tensor).to(recorded.dtype).contiguous()
    strides = packed_strides(recorded.shape)
    return BaseSlice(
        tensor=copy.piece.name,
        first=sum(n * stride for n, stride in zip(box.offset, strides, strict=True)),
        count=values.numel(),
        digest=f"{digest(Shard(values, recorded.shape, offset=box.offset)):032x}",
        rearranged=copy.rearranged,
    )
