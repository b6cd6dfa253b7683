"""Finds a version again in the tensors that an engine computes with."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from unstick._regions import Region
from unstick._shards import no_collection
from unstick.engines.engine import Engine
from unstick.engines.provenance import Provenance
from unstick.engines.rehearsal import Plan
from unstick.errors import WrongWeightsError
from unstick.kernels import digests

_SPOTS = 8
_SPOT_ELEMENTS = 1 << 14


Tensors = dict[str, torch.Tensor]


class Spot(NamedTuple):
    """A slice of `name`, in the storage of the engine's `holder`, which is looked up each time."""

    name: str
    holder: str
    region: Region
    digest: int | None = None

    def __str__(self) -> str:
        return repr(self.name) if self.name == self.holder else f"{self.name!r} (in {self.holder})"


@no_collection()
def _as_they_are(spots: list[Spot], tensors: Tensors) -> list[Spot]:
    """With the digests of what is there now, or None where nothing is."""
    views = {}
    for at, spot in enumerate(spots):
        try:
            views[at] = spot.region.view(tensors[spot.holder])
        except (KeyError, ValueError):
            continue
    found = dict(zip(views, digests(list(views.values())), strict=True))
    return [Spot(*spot[:3], found.get(at)) for at, spot in enumerate(spots)]


def _wrong(spots: list[Spot], tensors: Tensors) -> list[Spot]:
    return [
        spot for spot, now in zip(spots, _as_they_are(spots, tensors), strict=True) if spot != now
    ]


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
        wrong = _wrong(self.spots if in_full else self.samples, engine.tensors())
        _refuse_if(wrong, f"no longer holds version {self.version} of")


def read_back(engine: Engine, plan: Plan, provenance: Provenance, version: int) -> Holding:
    """Raises unless each planned tensor is there bit for bit, or was seen being transformed."""
    tensors = {name: tensor for name, tensor in engine.tensors().items() if not tensor.is_meta}
    spots, derived = _locate(tensors, provenance)
    wrong = _wrong(spots, tensors)
    spots = list(set(spots).difference(wrong))
    repacked_unseen = plan.repacked & provenance.placed

    _refuse_if([spot for spot in wrong if spot.name not in repacked_unseen], "holds wrong bits in")
    received = {spot.name for spot in wrong}.union(*derived.values())
    absent = plan.targets.keys() - received - {spot.name for spot in spots}
    if unexplained := absent - repacked_unseen - provenance.consumed:
        _refuse_if(
            map(repr, unexplained - provenance.still_derived()),
            "reported success, but did not load",
        )
    received |= absent

    # What cannot be compared with the run can still be watched for changes.
    opaque = {holder: min(names) for holder, names in derived.items()}
    opaque |= {t: name for name in received for t in plan.targets[name] if t in tensors}
    spots += _as_they_are(
        [Spot(name, holder, _bytes_of(tensors[holder])) for holder, name in opaque.items()], tensors
    )

    spots.sort(key=lambda spot: (-spot.region.elements, spot.name))
    corners = [
        spot._replace(region=spot.region.corner(_SPOT_ELEMENTS))
        for spot in spots[:: max(len(spots) // _SPOTS, 1)]
    ]
    samples = _as_they_are(corners, tensors)
    return Holding(version, len(plan.targets) - len(received), sorted(received), spots, samples)


def _bytes_of(tensor: torch.Tensor) -> Region:
    span = Region.of(tensor).span
    return Region(torch.uint8, span.start, (len(span),), (1,))


def _locate(tensors: Tensors, provenance: Provenance) -> tuple[list[Spot], dict[str, set[str]]]:
    """The exact copies in the engine's tensors, and the names from which those were computed."""
    spots, derived = set(), {}
    for holder, tensor in tensors.items():
        contents, whole = provenance.of(tensor), Region.of(tensor)
        spots |= {
            Spot(name, holder, region, expected.digest)
            for name, region, expected in contents.pieces
            if whole.spans(region)
        }
        if contents.derived:
            derived[holder] = contents.derived
    return list(spots), derived


def _refuse_if(culprits: Iterable[object], complaint: str) -> None:
    if names := sorted(set(map(str, culprits))):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        noun = "tensor" if len(names) == 1 else "tensors"
        some = ", ".join(names[:5])
        raise WrongWeightsError(f"wrong weights: the engine {complaint} {noun} {some}{more}")
