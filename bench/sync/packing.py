"""The baselines' ways to round masters into a bucket."""

import importlib
from collections.abc import Callable

import torch

from .buckets import Bucket, buckets_over, new_slots
from .contender import Arena, Contender, Setting, grid

Pack = Callable[[Bucket], None]


def cast(bucket: Bucket) -> None:
    torch._foreach_copy_(bucket.parts, bucket.pieces)


def eager_stochastic(bucket: Bucket) -> None:
    """The usual recipe: add 16 random bits and truncate, here in place on a piece in the cache."""
    for part, piece in zip(bucket.parts, bucket.pieces, strict=True):
        bits = torch.randint(1 << 16, piece.shape, dtype=torch.int32, device=piece.device)
        bits.add_(piece.view(torch.int32)).bitwise_and_(-1 << 16)
        part.copy_(bits.view(torch.float32))


def torchao_stochastic(bucket: Bucket) -> None:
    # What its optimizers call. It has no public name.
    rounded = importlib.import_module("torchao.optim.quant_utils")._fp32_to_bf16_sr
    for part, piece in zip(bucket.parts, bucket.pieces, strict=True):
        part.copy_(rounded(piece))


class Packer(Contender):
    """A contender that sends the masters through preallocated buckets."""

    def __init__(self, arena: Arena, pack: Pack = cast) -> None:
        super().__init__(arena)
        self.pack = pack
        self.setting = Setting()

    def settings(self) -> list[Setting]:
        if self.pack is cast:
            return grid(self.arena.case, cpu=(1, 4, 16), gpu=(64, 512))
        # Random numbers take most of the time, whatever the bucket.
        return grid(self.arena.case, cpu=(2,), gpu=(64,))

    def prepare(self, setting: Setting) -> None:
        if setting.bucket != self.setting.bucket:
            self.slots = new_slots(setting.bucket, self.arena.case.device)
            self.buckets = buckets_over(self.slots, self.masters)
        super().prepare(setting)
