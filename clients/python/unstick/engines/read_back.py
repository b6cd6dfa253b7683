"""Finds a version again in the tensors that an engine computes with."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from unstick.engines.engine import Engine
from unstick.engines.provenance import Piece, Provenance
from unstick.engines.regions import Region
from unstick.engines.rehearsal import Plan
from unstick.errors import WrongWeightsError
from unstick.kernels import digest

_SPOTS = 8
_SPOT_ELEMENTS = 1 << 14


class Spot(NamedTuple):
    """A piece in the storage of the engine's tensor `holder`, which is looked up each time."""

    holder: str
    piece: Piece

    def __str__(self) -> str:
        name = self.piece.name
        return repr(name) if name == self.holder else f"{name!r} (in {self.holder})"

    def digest(self, tensors: dict[str, torch.Tensor]) -> int | None:
        try:
            return digest(self.piece.region.view(tensors[self.holder]))
        except (KeyError, ValueError):
            return None

    def resampled(self, region: Region, tensors: dict[str, torch.Tensor]) -> "Spot":
        now = digest(region.view(tensors[self.holder]))
        return Spot(self.holder, Piece(self.piece.name, region, now))


@dataclass(frozen=True)
class Holding:
    """What a rank holds after a load."""

    version: int
    read_back: int
    received: list[str]
    spots: list[Spot]
    samples: list[Spot]
    """A few small ones, enough to notice weights that were replaced or discarded."""

    def verify(self, engine: Engine, *, in_full: bool) -> None:
        tensors = engine.tensors()
        spots = self.spots if in_full else self.samples
        _refuse_if(
            [spot for spot in spots if spot.digest(tensors) != spot.piece.digest],
            f"no longer holds version {self.version} of",
        )


def read_back(engine: Engine, plan: Plan, provenance: Provenance, version: int) -> Holding:
    """Raises unless each planned tensor is there bit for bit, or was seen being transformed."""
    tensors = {name: tensor for name, tensor in engine.tensors().items() if not tensor.is_meta}
    spots, derived = _locate(tensors, provenance)
    wrong = [spot for spot in spots if spot.digest(tensors) != spot.piece.digest]
    spots = sorted(set(spots) - set(wrong), key=str)

    def repacked_unseen(name: str) -> bool:
        targets = plan.targets[name]
        return name in provenance.placed and bool(targets) and all(map(engine.may_repack, targets))

    _refuse_if([s for s in wrong if not repacked_unseen(s.piece.name)], "holds wrong bits in")
    received = {spot.piece.name for spot in wrong}.union(*derived.values())
    absent = plan.targets.keys() - received - {spot.piece.name for spot in spots}
    elsewhere = provenance.consumed | provenance.still_derived()
    _refuse_if(
        [repr(name) for name in absent - elsewhere if not repacked_unseen(name)],
        "reported success, but did not load",
    )
    received |= absent

    # What cannot be compared with the run can still be watched for changes.
    opaque = {holder: min(names) for holder, names in derived.items()}
    opaque |= {t: name for name in received for t in plan.targets[name] if t in tensors}
    for holder, name in opaque.items():
        span = Region.of(tensors[holder]).span
        raw = Region(torch.uint8, span.start, (len(span),), (1,))
        spots.append(Spot(holder, Piece(name, raw, 0)).resampled(raw, tensors))

    by_size = sorted(spots, key=lambda spot: -spot.piece.region.elements)
    samples = [
        spot.resampled(spot.piece.region.corner(_SPOT_ELEMENTS), tensors)
        for spot in by_size[:: max(len(by_size) // _SPOTS, 1)]
    ]
    return Holding(version, len(plan.targets) - len(received), sorted(received), spots, samples)


def _locate(
    tensors: dict[str, torch.Tensor], provenance: Provenance
) -> tuple[list[Spot], dict[str, set[str]]]:
    """The exact copies in the engine's tensors, and the names from which those were computed."""
    spots, derived = [], {}
    for holder, tensor in tensors.items():
        contents, whole = provenance.of(tensor), Region.of(tensor)
        spots += [
            Spot(holder, piece) for piece in set(contents.pieces) if whole.spans(piece.region)
        ]
        if contents.derived:
            derived[holder] = contents.derived
    return spots, derived


def _refuse_if(culprits: Iterable[object], complaint: str) -> None:
    if names := sorted(set(map(str, culprits))):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        noun = "tensor" if len(names) == 1 else "tensors"
        some = ", ".join(names[:5])
        raise WrongWeightsError(f"wrong weights: the engine {complaint} {noun} {some}{more}")
