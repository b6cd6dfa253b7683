"""Cuts a model into buckets, and lays them over two buffers that take turns."""

from dataclasses import dataclass

import torch

from .weights import Weights

SLOTS = 2  # One is filled while the other travels.


@dataclass(frozen=True)
class Bucket:
    pieces: list[torch.Tensor]  # Flat views of the model's tensors.
    packed: torch.Tensor
    parts: list[torch.Tensor]  # Views of `packed`, one for each piece.

    def unpack(self) -> None:
        torch._foreach_copy_(self.pieces, self.parts)


def new_slots(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(SLOTS, size // 2, dtype=torch.bfloat16, device=device)


def cut(weights: Weights, size: int) -> list[list[torch.Tensor]]:
    """Pieces that fill buckets of `size` bytes of bf16."""
    groups: list[list[torch.Tensor]] = []
    room = 0
    for tensor in weights.values():
        rest = tensor.view(-1)
        while len(rest):
            if room == 0:
                groups.append([])
                room = size // 2
            piece, rest = rest[:room], rest[room:]
            groups[-1].append(piece)
            room -= len(piece)
    return groups


def buckets_over(slots: torch.Tensor, weights: Weights) -> list[Bucket]:
    buckets = []
    for number, pieces in enumerate(cut(weights, slots[0].nbytes)):
        lengths = [len(piece) for piece in pieces]
        packed = slots[number % SLOTS, : sum(lengths)]
        buckets.append(Bucket(pieces, packed, list(packed.split_with_sizes(lengths))))
    return buckets
