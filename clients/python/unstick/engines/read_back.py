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


class Watch:
    """Notices changes to some spots, which have their digests."""

    def __init__(self, spots: Iterable[Spot], tensors: Tensors) -> None:
        self.spots = sorted(spots, key=lambda spot: (-spot.region.elements, spot.name))
        corners = [
            spot._replace(region=spot.region.corner(_SPOT_ELEMENTS))
            for spot in self.spots[:: max(len(self.spots) // _SPOTS, 1)]
        ]
        # A few small ones, enough to notice weights that were replaced or discarded.
        self._samples = _as_they_are(corners, tensors)
        self._starts = {spot.holder: _start_of(tensors[spot.holder]) for spot in self.spots}

    @staticmethod
    def of_parameters(engine: Engine) -> "Watch":
        """All of them, as they are now."""
        tensors = engine.tensors()
        names = [name for name, _ in engine.model.named_parameters() if name in tensors]
        spots = [Spot(name, name, _bytes_of(tensors[name])) for name in names]
        return Watch(_as_they_are(spots, tensors), tensors)

    def verify(self, engine: Engine, complaint: str, *, in_full: bool) -> None:
        if engine.is_resident():
            tensors = engine.tensors()
            spots = self.spots if in_full else self._samples
            _refuse_if(_wrong([self._moved(spot, tensors) for spot in spots], tensors), complaint)

    def _moved(self, spot: Spot, tensors: Tensors) -> Spot:
        """An adapter may have come back to another slot of the same buffers."""
        start, holder = self._starts[spot.holder], tensors.get(spot.holder)
        if holder is None or not (shift := _start_of(holder) - start):
            return spot
        offset = spot.region.offset + shift // spot.region.dtype.itemsize
        return spot._replace(region=spot.region._replace(offset=offset))


def _start_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


@dataclass(frozen=True)
class Holding:
    """What a rank holds after a load."""

    engine: Engine
    version: int
    read_back: int
    received: list[str]
    watch: Watch

    def verify(self, *, in_full: bool) -> None:
        complaint = f"no longer holds version {self.version} of"
        self.watch.verify(self.engine, complaint, in_full=in_full)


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
    count = len(plan.targets) - len(received)
    return Holding(engine, version, count, sorted(received), Watch(spots, tensors))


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
