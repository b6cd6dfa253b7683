"""The digests of a sharded model's tensors in its checkpoint's layout. Nothing is gathered."""

from collections.abc import Iterable, Iterator, Sequence

import torch

from unstick.kernels import digest
from unstick.layout import Box, Part, SavedTensor
from unstick.shard import Shard
from unstick.trainer.pieces import Piece
from unstick.trainer.ranks import Ranks


def _shard_of(saved: SavedTensor, part: Part, box: Box, data: torch.Tensor) -> Shard | None:
    """What `data`, at `box` of the part's tensor, gives to `saved`."""
    if (common := box.overlap(part.source)) is None:
        return None
    data = data[common.within(box).slices]
    if part.reshapes:  # It is all of `saved`, and a digest counts elements in row-major order.
        return Shard(
            data.contiguous(), part.source.extent, offset=common.within(part.source).offset
        )
    backwards = Part(part.tensor, part.target, part.source).cut(common)
    assert backwards is not None
    target, data = backwards.source, data.reshape(backwards.source.extent)
    if saved.transposed:
        target, data = target.transposed(), data.mT
    return Shard(data.contiguous(), saved.final_shape, offset=target.offset)


def _mine(pieces: Iterable[Piece], layout: Iterable[SavedTensor]) -> Iterator[tuple[str, str, int]]:
    by_name = {name: piece for piece in pieces for name in piece.names}
    for saved in layout:
        for number, part in enumerate(saved.parts):
            if (piece := by_name.get(part.tensor)) is not None:
                for box, data in piece.boxes(piece.served):
                    if (shard := _shard_of(saved, part, box, data)) is not None:
                        yield saved.name, f"{number}{box}", digest(shard)


def checkpoint_digests(
    pieces: Iterable[Piece], layout: Sequence[SavedTensor], ranks: Ranks
) -> dict[str, int]:
    """Collective. `layout` is the whole checkpoint."""
    # Replicas hold the same boxes, which count once.
    boxes = {
        (name, place): number
        for told in ranks.gather(list(_mine(pieces, layout)))
        for name, place, number in told
    }
    sums = dict.fromkeys((saved.name for saved in layout), 0)
    for (name, _), number in boxes.items():
        sums[name] = (sums[name] + number) % (1 << 128)
    return sums
