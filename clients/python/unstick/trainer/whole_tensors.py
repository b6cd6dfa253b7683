"""A version as whole tensors, one after another, for frameworks that feed engines themselves."""

import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from unstick.errors import UnstickError
from unstick.layout import SavedTensor, completed
from unstick.subscriber import Subscriber
from unstick.trainer.pieces import Piece
from unstick.trainer.ranks import Ranks

BUCKET_BYTES = 256 << 20
_SCALE_BLOCK = 128


class Entry(NamedTuple):
    names: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    exponent: int | None = None
    """Of an fp8 tensor, and of its scale."""

    @property
    def is_scale(self) -> bool:
        return self.exponent is not None and self.dtype == torch.float32

    @property
    def name(self) -> str:
        """The run's."""
        return max(self.names, key=str.encode)

    @property
    def unchanged(self) -> SavedTensor:
        return SavedTensor.unchanged(self.name, self.shape, sorted(set(self.names) - {self.name}))

    @property
    def bytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize


Stream = Iterator[tuple[Entry, torch.Tensor]]


class Interruption(NamedTuple):
    rest: Sequence[Entry]
    reason: str


def entries_of(pieces: Iterable[Piece], ranks: Ranks) -> list[Entry]:
    """Collective. All ranks' tensors as they are served, in the model's order."""
    mine = [(p.names, p.shape, str(p.served.dtype)) for p in pieces]
    dtypes = {str(one): one for one in vars(torch).values() if type(one) is torch.dtype}
    entries = (
        Entry(tuple(names), tuple(shape), dtypes[dtype])
        for names, shape, dtype in itertools.chain(*ranks.gather(mine))
    )
    return list(dict.fromkeys(entries))


def in_fp8(
    entries: Sequence[Entry], layout: Sequence[SavedTensor], exponents: Mapping[str, int]
) -> list[Entry]:
    """With those tensors in fp8, and then the scales that the sidecars add."""
    weights = [
        entry._replace(dtype=torch.float8_e4m3fn, exponent=exponents[entry.name])
        if entry.name in exponents
        else entry
        for entry in entries
    ]
    scales = []
    for saved in completed(layout, (entry.unchanged for entry in entries)) if exponents else ():
        if (exponent := exponents.get(saved.parts[0].tensor)) is not None:
            blocks = (-(-extent // _SCALE_BLOCK) for extent in saved.final_shape[-2:])
            shape = (*saved.final_shape[:-2], *blocks)
            scales.append(Entry((f"{saved.name}_scale_inv",), shape, torch.float32, exponent))
    return weights + scales


def buckets_of(entries: Iterable[Entry], limit: int) -> Iterator[list[Entry]]:
    """A tensor above the limit gets a bucket to itself."""
    bucket: list[Entry] = []
    size = 0
    for entry in entries:
        if bucket and size + entry.bytes > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(entry)
        size += entry.bytes
    if bucket:
        yield bucket


def empty_tensors(entries: Iterable[Entry], device: torch.device) -> dict[str, torch.Tensor]:
    return {e.names[0]: torch.empty(e.shape, dtype=e.dtype, device=device) for e in entries}


def from_sidecar(
    subscriber: Subscriber,
    entries: Sequence[Entry],
    version: int,
    device: torch.device,
    limit: int = BUCKET_BYTES,
) -> Stream:
    buckets = list(buckets_of(entries, limit))
    for bucket in buckets:
        # New memory each time, since an engine may hold on to what it is given.
        tensors = empty_tensors(bucket, device)
        subscriber.load_part(tensors, version=version)
        if bucket is buckets[-1]:
            # Where the caller puts them is out of sight.
            subscriber.report(version=version, received=[entry.names[0] for entry in entries])
        for entry in bucket:
            yield entry, tensors.pop(entry.names[0])


def as_saved(stream: Stream, layout: Sequence[SavedTensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """The checkpoint's tensors, each contiguous, and under one name of a tie."""
    users: dict[str, list[SavedTensor]] = {}
    for saved in layout:
        for name in {part.tensor for part in saved.parts}:
            users.setdefault(name, []).append(saved)
    arrived: dict[str, dict[str, torch.Tensor]] = {}
    for entry, tensor in stream:
        if not (names := [name for name in entry.names if name in users]):
            yield entry.names[0], tensor
        for name in names:
            for saved in users[name]:
                sources = arrived.setdefault(saved.name, {})
                sources[name] = tensor
                if all(part.tensor in sources for part in saved.parts):
                    yield saved.name, _assembled(saved, arrived.pop(saved.name))


def _assembled(saved: SavedTensor, sources: dict[str, torch.Tensor]) -> torch.Tensor:
    boxes = [sources[part.tensor][part.source.slices] for part in saved.parts]
    if len(boxes) == 1:
        whole = boxes[0].reshape(saved.shape)
    else:
        whole = boxes[0].new_empty(saved.shape)
        for part, box in zip(saved.parts, boxes, strict=True):
            whole[part.target.slices] = box.reshape(part.target.extent)
    return (whole.mT if saved.transposed else whole).contiguous()


def while_all_have_it(
    ranks: Ranks, entries: Sequence[Entry], stream: Stream, limit: int
) -> Generator[tuple[Entry, torch.Tensor], None, Interruption | None]:
    """Collective. Passes on `from_sidecar`'s stream up to the first bucket that a rank lacks."""
    done = 0
    for bucket in buckets_of(entries, limit):
        loaded, problem = [], None
        try:
            loaded = list(itertools.islice(stream, len(bucket)))
        except UnstickError as error:
            problem = error
        if failures := ranks.failures(problem):
            return Interruption(entries[done:], str(next(iter(failures.values()))))
        done += len(bucket)
        while loaded:
            yield loaded.pop(0)
    return None


def from_ranks(
    ranks: Ranks, entries: Sequence[Entry], pieces: Sequence[Piece], device: torch.device
) -> Stream:
    """Collective, and slow: pieces the forward weights together while the sidecars are away."""
    by_names: dict[tuple[str, ...], list[Piece]] = {}
    for piece in pieces:
        by_names.setdefault(piece.names, []).append(piece)
    for entry in entries:
        scale = 2.0 ** (entry.exponent or 0)
        if entry.is_scale:
            yield entry, torch.full(entry.shape, scale, dtype=entry.dtype, device=device)
            continue
        whole = torch.zeros(entry.shape, dtype=entry.dtype, device="cpu")
        for piece in by_names.get(entry.names, ()):
            piece.place_in(whole).copy_(piece.served if scale == 1 else piece.served / scale)
        ranks.combine(whole)
        yield entry, whole.to(device)
