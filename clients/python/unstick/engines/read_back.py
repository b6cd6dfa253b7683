"""Finds a version again in the tensors that an engine computes with."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from unstick._regions import Region
from unstick._shards import no_collection
from unstick.engines.engine import Engine
from unstick.engines.provenance import Provenance
from unstick.engines.rehearsal import LoadPlan
from unstick.errors import WrongWeightsError
from unstick.kernels import digests

_SAMPLES = 8
_SAMPLE_ELEMENTS = 1 << 14


Tensors = dict[str, torch.Tensor]


class HeldSlice(NamedTuple):
    """A slice of `name`, in the storage of the engine's `holder`, which is looked up each time."""

    name: str
    holder: str
    region: Region
    digest: int | None = None

    def __str__(self) -> str:
        return repr(self.name) if self.name == self.holder else f"{self.name!r} (in {self.holder})"


@no_collection()
def _as_they_are(slices: list[HeldSlice], tensors: Tensors) -> list[HeldSlice]:
    """With the digests of what is there now, or None where nothing is."""
    views = {}
    for at, held in enumerate(slices):
        try:
            views[at] = held.region.view(tensors[held.holder])
        except (KeyError, ValueError):
            continue
    found = dict(zip(views, digests(list(views.values())), strict=True))
    return [HeldSlice(*held[:3], found.get(at)) for at, held in enumerate(slices)]


def _wrong(slices: list[HeldSlice], tensors: Tensors) -> list[HeldSlice]:
    return [
        held for held, now in zip(slices, _as_they_are(slices, tensors), strict=True) if held != now
    ]


class ChangeDetector:
    """Notices changes to some slices, which have their digests."""

    def __init__(self, slices: Iterable[HeldSlice], tensors: Tensors) -> None:
        self.slices = sorted(slices, key=lambda held: (-held.region.elements, held.name))
        corners = [
            held._replace(region=held.region.corner(_SAMPLE_ELEMENTS))
            for held in self.slices[:: max(len(self.slices) // _SAMPLES, 1)]
        ]
        # A few small ones, enough to notice weights that were replaced or discarded.
        self._samples = _as_they_are(corners, tensors)
        self._starts = {held.holder: _start_of(tensors[held.holder]) for held in self.slices}

    @staticmethod
    def of_parameters(engine: Engine) -> "ChangeDetector":
        """All of them, as they are now."""
        tensors = engine.tensors()
        names = [name for name, _ in engine.model.named_parameters() if name in tensors]
        slices = [HeldSlice(name, name, _bytes_of(tensors[name])) for name in names]
        return ChangeDetector(_as_they_are(slices, tensors), tensors)

    def verify(self, engine: Engine, complaint: str, *, in_full: bool) -> None:
        if engine.is_resident():
            tensors = engine.tensors()
            slices = self.slices if in_full else self._samples
            _refuse_if(_wrong([self._moved(held, tensors) for held in slices], tensors), complaint)

    def _moved(self, held: HeldSlice, tensors: Tensors) -> HeldSlice:
        """An adapter may have come back to another slot of the same buffers."""
        start, holder = self._starts[held.holder], tensors.get(held.holder)
        if holder is None or not (shift := _start_of(holder) - start):
            return held
        offset = held.region.offset + shift // held.region.dtype.itemsize
        return held._replace(region=held.region._replace(offset=offset))


def _start_of(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


@dataclass(frozen=True)
class HeldVersion:
    """What a rank holds after a load."""

    engine: Engine
    version: int
    read_back: int
    received: list[str]
    detector: ChangeDetector

    def verify(self, *, in_full: bool) -> None:
        complaint = f"no longer holds version {self.version} of"
        self.detector.verify(self.engine, complaint, in_full=in_full)


def read_back(engine: Engine, plan: LoadPlan, provenance: Provenance, version: int) -> HeldVersion:
    """Raises unless each planned tensor is there bit for bit, or was seen being transformed."""
    tensors = {name: tensor for name, tensor in engine.tensors().items() if not tensor.is_meta}
    slices, derived = _locate(tensors, provenance)
    wrong = _wrong(slices, tensors)
    slices = list(set(slices).difference(wrong))
    repacked_unseen = plan.repacked & provenance.placed

    _refuse_if([held for held in wrong if held.name not in repacked_unseen], "holds wrong bits in")
    received = {held.name for held in wrong}.union(*derived.values())
    absent = plan.targets.keys() - received - {held.name for held in slices}
    if unexplained := absent - repacked_unseen - provenance.consumed:
        _refuse_if(
            map(repr, unexplained - provenance.still_derived()),
            "reported success, but did not load",
        )
    received |= absent

    # What cannot be compared with the run can still be watched for changes.
    opaque = {holder: min(names) for holder, names in derived.items()}
    opaque |= {t: name for name in received for t in plan.targets[name] if t in tensors}
    slices += _as_they_are(
        [HeldSlice(name, holder, _bytes_of(tensors[holder])) for holder, name in opaque.items()],
        tensors,
    )
    count = len(plan.targets) - len(received)
    return HeldVersion(engine, version, count, sorted(received), ChangeDetector(slices, tensors))


def _bytes_of(tensor: torch.Tensor) -> Region:
    span = Region.of(tensor).span
    return Region(torch.uint8, span.start, (len(span),), (1,))


def _locate(
    tensors: Tensors, provenance: Provenance
) -> tuple[list[HeldSlice], dict[str, set[str]]]:
    """The exact copies in the engine's tensors, and the names from which those were computed."""
    slices, derived = set(), {}
    for holder, tensor in tensors.items():
        contents, whole = provenance.of(tensor), Region.of(tensor)
        slices |= {
            HeldSlice(name, holder, region, expected.digest)
            for name, region, expected in contents.pieces
            if whole.spans(region)
        }
        if contents.derived:
            derived[holder] = contents.derived
    return list(slices), derived


def _refuse_if(culprits: Iterable[object], complaint: str) -> None:
    if names := sorted(set(map(str, culprits))):
        more = f" and {len(names) - 5} more" if len(names) > 5 else ""
        noun = "tensor" if len(names) == 1 else "tensors"
        some = ", ".join(names[:5])
        raise WrongWeightsError(f"wrong weights: the engine {complaint} {noun} {some}{more}")
