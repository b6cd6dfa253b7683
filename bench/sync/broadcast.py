"""Baselines that broadcast with torch.distributed: by Gloo on CPUs, and by NCCL on GPUs."""

import functools
import tempfile
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from harness import MIB

from .buckets import SLOTS, Bucket, buckets_over, new_slots
from .case import Case
from .contender import Arena, Contender, Setting, grid
from .packing import Packer
from .receivers import Receiver


def _join(case: Case, rank: int, store: str) -> None:
    backend = "nccl" if case.on_gpu else "gloo"
    dist.init_process_group(backend, store, rank=rank, world_size=case.receivers + 1)


def _join_receiver(receiver: Receiver, store: str) -> None:
    _join(receiver.case, receiver.rank, store)


def _form_group(arena: Arena) -> None:
    store = f"file://{arena.stack.enter_context(tempfile.TemporaryDirectory())}/store"
    arena.receivers.begin(_join_receiver, store)
    _join(arena.case, 0, store)
    arena.receivers.wait()
    # NCCL's ranks must leave together, so the receivers are told first.
    arena.stack.callback(dist.destroy_process_group)
    arena.stack.callback(lambda: arena.receivers.begin(_leave))


def _leave(receiver: Receiver) -> None:
    dist.destroy_process_group()


def _in_flight(setting: Setting) -> int:
    return SLOTS if setting.overlap else 1


def _broadcast_each(tensors: Iterable[torch.Tensor], setting: Setting) -> None:
    """It takes the next tensor only once a slot is free."""
    pending: deque[Any] = deque()
    for tensor in tensors:
        pending.append(dist.broadcast(tensor, 0, async_op=True))
        if len(pending) == _in_flight(setting):
            pending.popleft().wait()
    for work in pending:
        work.wait()


class _Broadcaster(Contender):
    @staticmethod
    def obstacle(case: Case) -> str | None:
        shared = case.on_gpu and (case.colocated or case.receivers > 1)
        return "two ranks of NCCL cannot share a GPU" if shared else None

    def prepare(self, setting: Setting) -> None:
        self.arena.only(_form_group)
        super().prepare(setting)


def _receive_tensors(receiver: Receiver, setting: Setting) -> None:
    _broadcast_each(receiver.targets.values(), setting)


class PerTensor(_Broadcaster):
    """Casts each tensor to a new one, which is received straight into its target."""

    def settings(self) -> list[Setting]:
        settings = grid(self.arena.case, cpu=(0,), gpu=(0,))
        return settings + [replace(one, overlap=False) for one in settings]

    def sync(self) -> None:
        self.arena.receivers.begin(_receive_tensors, self.setting)
        _broadcast_each((one.bfloat16() for one in self.masters.values()), self.setting)
        self.arena.receivers.wait()


@functools.cache
def _buckets_of(receiver: Receiver, size: int) -> list[Bucket]:
    return buckets_over(new_slots(size, receiver.case.receiver_device), receiver.targets)


def _receive_buckets(receiver: Receiver, setting: Setting) -> None:
    def post(bucket: Bucket) -> Any:  # noqa: ANN401
        # A bucket that lies within one tensor is received in place.
        into = bucket.packed if len(bucket.pieces) > 1 else bucket.pieces[0]
        return dist.broadcast(into, 0, async_op=True)

    buckets, ahead = _buckets_of(receiver, setting.bucket), _in_flight(setting)
    pending = deque(map(post, buckets[:ahead]))
    for number, bucket in enumerate(buckets):
        pending.popleft().wait()
        if len(bucket.pieces) > 1:
            bucket.unpack()
        if number + ahead < len(buckets):
            pending.append(post(buckets[number + ahead]))


class Packed(Packer, _Broadcaster):
    def settings(self) -> list[Setting]:
        settings = super().settings()
        # With few cores, overlap can cost more than it hides.
        return settings + [replace(one, overlap=False) for one in settings if one.bucket == 4 * MIB]

    def sync(self) -> None:
        self.arena.receivers.begin(_receive_buckets, self.setting)
        _broadcast_each(map(self._filled, self.buckets), self.setting)
        self.arena.receivers.wait()

    def _filled(self, bucket: Bucket) -> torch.Tensor:
        self.pack(bucket)
        return bucket.packed
