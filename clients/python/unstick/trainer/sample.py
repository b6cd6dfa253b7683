"""A fixed sample of a model's masters, which is the same under any sharding."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from unstick.trainer.pieces import Piece
from unstick.trainer.ranks import Ranks

SIZE = 1 << 18


def indices_of(name: str, elements: int, every: int) -> torch.Tensor:
    """One flat index in each run of about `every`, and at least one."""
    count = max(round(elements / every), 1)
    edges = np.arange(count + 1) * elements // count
    draws = np.random.PCG64(zlib.crc32(name.encode())).random_raw(count)
    return torch.from_numpy(edges[:-1] + (draws % np.diff(edges).astype(np.uint64)).astype(int))


def held_by(piece: Piece, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Which of the tensor's flat `indices` the piece has, and their flat indices in its master."""
    if piece.offset is None:
        local = indices - piece.start
        mask = (local >= 0) & (local < piece.master.numel())
        return mask, local[mask]
    mask, local = torch.ones_like(indices, dtype=torch.bool), torch.zeros_like(indices)
    places = torch.unravel_index(indices, piece.shape) if piece.shape else ()
    for place, offset, extent in zip(places, piece.offset, piece.master.shape, strict=True):
        mask &= (place >= offset) & (place < offset + extent)
        local = local * extent + place - offset
    return mask, local[mask]


class _Pick(NamedTuple):
    master: int
    local: torch.Tensor


class Sample:
    """`pieces` stand for this rank's masters, and None for one that is left out. Collective."""

    def __init__(self, pieces: Sequence[Piece | None], ranks: Ranks) -> None:
        mine = {piece.name: math.prod(piece.shape) for piece in pieces if piece is not None}
        sizes = {name: size for told in ranks.gather(mine) for name, size in told.items() if size}
        every = max(math.ceil(sum(sizes.values()) / SIZE), 1)
        self.indices = {name: indices_of(name, size, every) for name, size in sizes.items()}
        self._counts = [len(indices) for indices in self.indices.values()]
        slots = self.by_name(torch.arange(sum(self._counts), device="cpu"))
        self._picks, held = [], [torch.zeros(0, dtype=torch.int64, device="cpu")]
        for at, piece in enumerate(pieces):
            if piece is not None and piece.name in sizes:
                mask, local = held_by(piece, self.indices[piece.name])
                self._picks.append(_Pick(at, local.to(piece.master.device)))
                held.append(slots[piece.name][mask])
        self._slots = torch.cat(held)
        self._ranks = ranks
        self._sharded = ranks.from_first(lambda: len(self._slots) < sum(self._counts))

    def by_name(self, values: torch.Tensor) -> Mapping[str, torch.Tensor]:
        return dict(zip(self.indices, torch.split(values, self._counts), strict=True))

    @torch.no_grad()
    def take(self, masters: Sequence[torch.Tensor]) -> torch.Tensor:
        """This rank's values in float32, with zeros for the others'."""
        values = torch.zeros(sum(self._counts), dtype=torch.float32, device="cpu")
        if self._picks and (self._sharded or self._ranks.rank == 0):
            parts = [masters[at].take(local.to(masters[at].device)) for at, local in self._picks]
            parts = [part.to(parts[0].device) for part in parts]
            values[self._slots] = torch.cat(parts).float().cpu()
        return values

    def complete(self, values: torch.Tensor) -> None:
        """Collective. Rank 0 then has them all."""
        if self._sharded:
            self._ranks.combine(values)
