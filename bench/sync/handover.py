"""Baselines that leave each bucket where the receivers can read it, and tell them."""

import abc
import functools
import importlib
import tempfile

import torch

from .buckets import SLOTS, Bucket, buckets_over, cut
from .case import Case, finish
from .contender import Arena, Setting, grid
from .packing import Packer
from .receivers import Receiver


class _Handover(Packer):
    def sync(self) -> None:
        for number, bucket in enumerate(self.buckets):
            if number >= SLOTS:
                self.arena.receivers.wait()
            self.pack(bucket)
            self._hand_over(number, bucket)
        for _ in self.buckets[:SLOTS]:
            self.arena.receivers.wait()

    @abc.abstractmethod
    def _hand_over(self, number: int, bucket: Bucket) -> None:
        """Has the receivers begin to take it."""


@functools.cache
def _pieces_of(receiver: Receiver, size: int) -> list[list[torch.Tensor]]:
    return cut(receiver.targets, size)


def _load_file(receiver: Receiver, size: int, number: int, path: str) -> None:
    mapped = importlib.import_module("safetensors.torch").load_file(path)
    for key, piece in enumerate(_pieces_of(receiver, size)[number]):
        piece.copy_(mapped[str(key)])


class Safetensors(_Handover):
    """In shards, so that the receivers load one while the next is written."""

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        self._save = importlib.import_module("safetensors.torch").save_file
        self._folder = arena.stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))

    def settings(self) -> list[Setting]:
        return grid(self.arena.case, cpu=(8, 32), gpu=(64,))

    def _hand_over(self, number: int, bucket: Bucket) -> None:
        path = f"{self._folder}/{number % SLOTS}.safetensors"
        self._save({str(key): part for key, part in enumerate(bucket.parts)}, path)
        self.arena.receivers.begin(_load_file, self.setting.bucket, number, path)


_mapped: dict[int, list[Bucket]] = {}  # In a receiver, by the id of their contender.


def _map_slots(receiver: Receiver, owner: int, slots: torch.Tensor) -> None:
    _mapped[owner] = buckets_over(slots, receiver.targets)


def _unpack(receiver: Receiver, owner: int, number: int) -> None:
    _mapped[owner][number].unpack()


class Ipc(_Handover):
    """As colocated frameworks do: the receivers map the trainer's buckets, by CUDA IPC on a GPU."""

    @staticmethod
    def obstacle(case: Case) -> str | None:
        return None if case.colocated else "it is for receivers on the trainer's device"

    def prepare(self, setting: Setting) -> None:
        new = setting.bucket != self.setting.bucket
        super().prepare(setting)
        if new:
            # PyTorch pickles a tensor for another process as a handle to its memory.
            self.arena.receivers.begin(_map_slots, id(self), self.slots)
            self.arena.receivers.wait()

    def _hand_over(self, number: int, bucket: Bucket) -> None:
        finish(self.arena.case.device)
        self.arena.receivers.begin(_unpack, id(self), number)
