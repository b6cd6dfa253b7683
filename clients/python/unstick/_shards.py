"""A caller's tensors, in the terms of the protocol and of the kernels."""

import contextlib
import copy
import functools
import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from unstick import _checks
from unstick._memory import Memory, check_writable, current_stream, memory_of
from unstick._native import HOST
from unstick.errors import RefusedError
from unstick.shard import Shard, Tensors
from unstick.v1 import model_pb2


class Place(NamedTuple):
    """Where a shard lies in its tensor: a box if `offset` is given, else from `start` on."""

    shape: tuple[int, ...]
    offset: tuple[int, ...] | None = None
    start: int = 0


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """With 100,000 tensors, looking for garbage among their tuples would take half the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Shards:
    """Names with the same memory become a tie, with one shard between them."""

    @no_collection()
    def __init__(self, tensors: Tensors, *, writable: bool, may_be_meta: bool = False) -> None:
        if not isinstance(tensors, Mapping):
            raise RefusedError(
                "expected a mapping from names to tensors, such as a state_dict(), "
                f"not a {type(tensors).__name__}"
            )
        self.owners: list[object] = []  # Keeps the memory alive.
        self.memories: list[tuple[str, Memory]] = []  # Of the first owners.
        self.ties: list[list[str]] = []
        self.entries: list[tuple[str, Memory, Place]] = []
        position: dict[tuple[Memory, Place], int] = {}
        for name, value in _flatten(tensors):
            data = value.data if isinstance(value, Shard) else value
            memory = memory_of(name, data, may_be_meta=may_be_meta)
            place = _place(name, value, memory)
            self.owners.append(data)
            self.memories.append((name, memory))
            at = position.setdefault((memory, place), len(self.entries))
            if at == len(self.entries) or not memory.elements or self.entries[at][0] == name:
                self.entries.append((name, memory, place))
            else:
                tie = sorted([self.entries[at][0], name])
                self.ties.append(tie)
                self.entries[at] = (tie[-1], memory, place)
        self.torch_tensors = [
            data
            for data, (_, memory) in zip(self.owners, self.memories, strict=True)
            if memory.stream is None
        ]
        places = {memory.gpu for _, memory, _ in self.entries if memory.elements}
        self.gpus, self.any_on_host = places - {HOST}, HOST in places
        self.has_cuda_arrays = bool(self.gpus) and len(self.torch_tensors) < len(self.owners)
        # The one on which the sidecar's buffers may be.
        self.gpu = min(self.gpus) if len(self.gpus) == 1 else HOST
        layout = [(name, m.dtype, m.extents, *place) for name, m, place in self.entries]
        self.signature: object = layout, self.ties, self.gpus  # Equal if the layouts are.
        self._is_writable = False
        if writable:
            self.check_writable()
        self.table = self._make_table()
        self.follow_streams()

    def __len__(self) -> int:
        return len(self.entries)

    def with_owners(self, tensors: list[object]) -> "Shards":
        """For other PyTorch tensors that are packed in the very same memory."""
        twin = copy.copy(self)
        twin.owners = twin.torch_tensors = tensors
        return twin

    def check_writable(self) -> None:
        if self._is_writable:
            return
        for (name, memory), data in zip(self.memories, self.owners, strict=False):
            check_writable(name, data, memory)
        self._is_writable = True

    def follow_streams(self) -> None:
        """Notes PyTorch's current stream on each GPU."""
        for gpu in self.gpus:
            if (rows := self._on_current_stream & (self.table[:, 8] == gpu)).any():
                self.table[rows, 9] = current_stream(gpu)

    @functools.cached_property
    def _on_current_stream(self) -> np.ndarray[tuple[int], np.dtype[np.bool_]]:
        return np.array([memory.stream is None for _, memory, _ in self.entries])

    def layout(self) -> model_pb2.Layout:
        layout = model_pb2.Layout()
        for name, memory, place in self.entries:
            shard = layout.shards.add(name=name, dtype=memory.dtype, shape=place.shape)
            if place.offset is not None:
                shard.box.offset.extend(place.offset)
                shard.box.extent.extend(memory.extents)
            else:
                shard.range.start, shard.range.count = place.start, memory.elements
        for names in self.ties:
            layout.ties.add(names=names)
        return layout

    def _make_table(self) -> np.ndarray[tuple[int, int], np.dtype[np.uint64]]:
        """One unstick_shard of the C library in each row."""

        def pointer_to(*parts: Sequence[int]) -> int:
            numbers = np.array([number for part in parts for number in part], np.int64)
            self.owners.append(numbers)
            return numbers.ctypes.data

        rows: list[int] = []
        for _, memory, place in self.entries:
            view = box = (0, 0)
            if memory.strides is not None:
                view = len(memory.extents), pointer_to(memory.extents, memory.strides)
            if place.offset is not None:
                box = len(place.shape), pointer_to(place.shape, place.offset, memory.extents)
            data = memory.address, memory.element_size, memory.elements
            rows += (*data, *view, *box, place.start, memory.gpu, memory.stream or 0)
        return np.array(rows, np.int64).view(np.uint64).reshape(len(self.entries), 10)


def _flatten(tensors: Tensors) -> Iterator[tuple[str, object]]:
    for name, value in tensors.items():
        _checks.text("a tensor's name", name)
        if isinstance(value, list | tuple) and all(isinstance(v, Shard) for v in value):
            for shard in value:
                yield name, shard
        else:
            yield name, value


def _numbers(what: str, values: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(_checks.whole(what, value, bits=63) for value in values)
    except TypeError:
        raise RefusedError(f"{what} must be a sequence, not {values!r}") from None


def _place(name: str, shard: object, memory: Memory) -> Place:
    if not isinstance(shard, Shard):
        return Place(memory.extents)
    shape = _numbers(f"the shape of tensor {name!r}", shard.shape)
    if shard.offset is None and shard.start is not None:
        start = _checks.whole(f"the start of tensor {name!r}", shard.start, bits=63)
        if start + memory.elements <= math.prod(shape):
            return Place(shape, start=start)
        part = f"{memory.elements} elements from index {start} do"
    elif shard.offset is not None and shard.start is None:
        offset = _numbers(f"the offset of tensor {name!r}", shard.offset)
        if len(offset) == len(memory.extents) == len(shape) and all(
            o + e <= s for o, e, s in zip(offset, memory.extents, shape, strict=True)
        ):
            return Place(shape, offset or None)
        part = f"a box of {list(memory.extents)} at {list(offset)} does"
    else:
        raise RefusedError(f"the Shard of tensor {name!r} needs either offset= or start=")
    raise RefusedError(f"tensor {name!r}: {part} not fit its shape {list(shape)}")
