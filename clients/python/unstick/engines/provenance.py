"""Keeps track of where the run's tensors go, as an engine copies and transforms them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from unstick._regions import Region, storage_of
from unstick.errors import WrongWeightsError
from unstick.kernels import digests

_WIDER = {
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
}


@dataclass(eq=False)
class Expected:
    """The digest of a slice. It is taken later, together with many others."""

    digest: int = 0
    seen: bool = False
    """Whether a copy has been found to have it."""
    source: Region | None = None
    """In a rehearsal, where it lies in the staged tensor."""


class Piece(NamedTuple):
    """A region that must hold an exact copy of a slice of the checkpoint's tensor `name`."""

    name: str
    region: Region
    expected: Expected


@dataclass
class Contents:
    """What is known of one storage."""

    staged: str | None = None
    """The checkpoint's tensor, if this is where it arrived."""
    pieces: list[Piece] = field(default_factory=list)
    derived: set[str] = field(default_factory=set)
    """The tensors from which some of it was computed."""
    written: set[Region] = field(default_factory=set)


class Provenance:
    """In a `rehearsal` tensors have no values, so nothing is digested.

    The tensors in `repacked` go where kernels may rewrite them unseen.
    """

    def __init__(self, *, rehearsal: bool, repacked: Collection[str] = ()) -> None:
        self.rehearsal, self._repacked = rehearsal, repacked
        self._storages: dict[StorageWeakRef, Contents] = {}
        self._owed: list[tuple[Expected, torch.Tensor]] = []
        self.reads: dict[str, set[Region]] = {}
        """In a rehearsal, the parts of each staged tensor that were used."""
        self.measured: set[str] = set()
        """Tensors whose shape was used, as for zeros where another rank adds the bias."""
        self.narrowed: dict[str, torch.dtype] = {}
        """Floating-point tensors that were cast to 8 bits or to integers, as they were."""
        self.widened: dict[str, torch.dtype] = {}
        """fp8 tensors that were cast to a wider type, as they were."""
        self.placed: set[str] = set()
        """Tensors that were copied into memory that stood ready for them."""
        self.consumed: set[str] = set()
        """Tensors that went where they cannot be followed, such as into a kernel's own memory."""

    def of(self, tensor: torch.Tensor) -> Contents:
        return self._storages.get(storage_of(tensor)) or Contents()

    def still_derived(self) -> set[str]:
        """Tensors whose products are still alive, wherever they are kept."""
        alive = (one for ref, one in self._storages.items() if not ref.expired())  # type: ignore[no-untyped-call]
        return {name for one in alive for name in one.derived}

    def stage(self, name: str, tensor: torch.Tensor) -> None:
        self._storages[storage_of(tensor)] = Contents(staged=name)

    def arrived(self, name: str, target: torch.Tensor) -> None:
        """A slice of `name` is fetched into `target`, and verified there, before `settle`."""
        piece = self._piece(name, target, target)
        piece.expected.seen = True
        self._storages.setdefault(storage_of(target), Contents()).pieces.append(piece)

    def read(self, tensor: torch.Tensor) -> set[str]:
        """The names on which its values depend."""
        contents, region = self.of(tensor), Region.of(tensor)
        if not region.elements:
            return set()
        if contents.staged is not None:
            if self.rehearsal:
                self.reads.setdefault(contents.staged, set()).add(region)
            return {contents.staged}
        return contents.derived | {piece.name for piece in _touching(contents.pieces, region)}

    def compute(self, target: torch.Tensor, names: set[str]) -> None:
        """`target` was computed from `names`, or is a constant if there are none."""
        self._write(target, names).derived |= names

    def overwrite(
        self, target: torch.Tensor, source: torch.Tensor, do_it: Callable[[], object]
    ) -> None:
        """`do_it` copies `source` to `target`. Most are plain ones from staging, and are quick."""
        name = self.of(source).staged
        contents = self._storages.setdefault(storage_of(target), Contents())
        alike = source.dtype == target.dtype and source.shape == target.shape
        if (
            name is None
            or contents.staged
            or name in self._repacked
            or not (alike and source.numel())
        ):
            self.check([source], [target])
            do_it()
            self.copy(target, source)
            return
        do_it()
        contents.pieces.append(self._piece(name, target, source))
        self.placed.add(name)

    def copy(self, target: torch.Tensor, source: torch.Tensor, *, placing: bool = True) -> None:
        """`source` was copied to `target`, which with `placing` stood ready for it."""
        names, origin = self.read(source), self.of(source)
        pieces = self._carry(target, source.expand(target.shape), origin) if names else []
        # A tensor's first copy replaces nothing, so whatever it lands on fails its read-back.
        contents = self._write(target, set() if origin.staged else names)
        contents.pieces += pieces
        contents.derived |= origin.derived | (names - {piece.name for piece in pieces})
        if placing:
            self.placed |= names
        if _is_wide(source.dtype) and not _is_wide(target.dtype):
            self.narrowed |= dict.fromkeys(names - origin.derived, target.dtype)
        if placing and source.dtype == torch.float8_e4m3fn and _is_wide(target.dtype):
            self.widened |= dict.fromkeys(names - origin.derived, target.dtype)
        if not names.isdisjoint(self._repacked):
            self.check([target], [])

    def settle(self) -> None:
        """Takes the digests that are owed, and lets go of their slices."""
        owed, self._owed = self._owed, []
        for (expected, _), found in zip(owed, digests([one for _, one in owed]), strict=True):
            expected.digest = found

    def check(self, inputs: Iterable[torch.Tensor], targets: Iterable[torch.Tensor]) -> None:
        """Comes before an operation, which may leave no later chance to compare its inputs."""
        if self.rehearsal:
            return
        due = [
            (piece, piece.region.view(tensor))
            for tensor in inputs
            for piece in _touching(self.of(tensor).pieces, Region.of(tensor))
            if not piece.expected.seen
        ]
        if self._owed and (
            due or any(self.of(one).staged or self.of(one).pieces for one in targets)
        ):
            self.settle()
        for (piece, _), found in zip(due, digests([one for _, one in due]), strict=True):
            if found != piece.expected.digest:
                raise WrongWeightsError(
                    f"the engine's copy of tensor {piece.name!r} has wrong bits"
                )
            piece.expected.seen = True

    def _write(self, target: torch.Tensor, replacing: set[str]) -> Contents:
        contents = self._storages.setdefault(storage_of(target), Contents())
        region = Region.of(target)
        contents.written.add(region)
        if contents.staged:
            contents.derived.add(contents.staged)
            contents.staged = None
        if replacing:
            gone = {
                id(piece) for piece in _touching(contents.pieces, region) if piece.name in replacing
            }
            contents.pieces = [piece for piece in contents.pieces if id(piece) not in gone]
        return contents

    def _carry(self, target: torch.Tensor, source: torch.Tensor, origin: Contents) -> list[Piece]:
        """The pieces that `target` holds after the copy."""
        if target.dtype not in (source.dtype, *_WIDER.get(source.dtype, ())):
            return []
        if origin.staged:
            return [self._piece(origin.staged, target, source)]
        old, new = Region.of(source), Region.of(target)
        pieces = _touching(origin.pieces, old)
        if any(piece.region.dtype != old.dtype for piece in pieces):
            return []
        same_layout = old.is_dense and old == new._replace(offset=old.offset)
        if same_layout and all(old.spans(piece.region) for piece in pieces):
            shift = new.offset - old.offset
            return [
                piece._replace(region=piece.region._replace(offset=piece.region.offset + shift))
                for piece in pieces
            ]
        if len(pieces) == 1 and pieces[0].region.is_dense and pieces[0].region.spans(old):
            # Part of an exact copy that has been checked is as good as part of the staged tensor.
            return [self._piece(pieces[0].name, target, source)]
        # Or several of them, one below another, go where rows are longer.
        return [
            self._piece(piece.name, target[rows], source[rows])
            for piece in pieces
            if (rows := _rows_of(piece.region, old))
        ]

    def _piece(self, name: str, target: torch.Tensor, source: torch.Tensor) -> Piece:
        piece = Piece(name, Region.of(target), Expected())
        if self.rehearsal:
            piece.expected.source = Region.of(source) if self.of(source).staged else None
        else:
            self._owed.append(
                (
                    piece.expected,
                    source if source.dtype == target.dtype else source.to(target.dtype),
                )
            )
        return piece


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _rows_of(part: Region, whole: Region) -> slice | None:
    """If `part` is some whole rows of a packed matrix."""
    packed = part.is_packed and whole.is_packed and whole.spans(part)
    if not (packed and len(whole.shape) == 2 and part.shape[1:] == whole.shape[1:]):
        return None
    first, rest = divmod(part.offset - whole.offset, whole.shape[1])
    return None if rest else slice(first, first + part.shape[0])


def _touching(pieces: Sequence[Piece], region: Region) -> list[Piece]:
    """Those that may overlap it."""
    span = region.span if pieces else range(0)
    return [
        p
        for p in pieces
        if max((own := p.region.span).start, span.start) < min(own.stop, span.stop)
    ]
