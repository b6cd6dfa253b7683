"""Masters in memory that a sidecar on the CPU reads in place."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from unstick._memory import Memory
from unstick._memory_file import MemoryFile, file_for, shared_files
from unstick._native import HOST
from unstick._shards import Shards
from unstick.errors import RefusedError
from unstick.shard import Shard

Value = TypeVar("Value")


def shared_copy(tensors: Mapping[str, Value]) -> dict[str, Value]:
    """Copies host tensors, or shards, into memory from which `publish` has nothing to copy.

    Tied names stay tied. The memory belongs to this process, and outlives any sidecar. Unlike
    ordinary memory, a forked child shares it too.
    """
    originals: dict[Memory, Any] = {}
    shards = Shards(cast(Any, tensors), writable=False)
    for (name, memory), data in zip(shards.memories, shards.owners, strict=False):
        if memory.gpu != HOST:
            raise RefusedError(f"tensor {name!r} is on a GPU, where a copy costs little")
        originals.setdefault(memory, data)
    file, offsets = file_for([memory.elements * memory.element_size for memory in originals])
    copies = {
        memory: _copy_into(file, offset, data)
        for (memory, data), offset in zip(originals.items(), offsets, strict=True)
    }
    in_order = (copies[memory] for _, memory in shards.memories)
    return {name: _replaced(value, in_order) for name, value in tensors.items()}


def _replaced(value: Any, copies: Iterator[Any]) -> Any:  # noqa: ANN401
    if isinstance(value, list | tuple):
        return [_replaced(shard, copies) for shard in value]
    data = next(copies)
    return dataclasses.replace(value, data=data) if isinstance(value, Shard) else data


def locate(shards: Shards) -> tuple[MemoryFile | None, list[int]]:
    """The file that has some of the shards, and their offsets if it has them all, packed."""
    memories = [memory for _, memory, _ in shards.entries] if shared_files else []
    for file in list(shared_files):
        inside = range(file.address, file.address + len(file))
        if not any(m.elements and m.address in inside for m in memories):
            continue
        if all(not m.elements or (m.address in inside and m.strides is None) for m in memories):
            return file, [m.address - file.address if m.elements else 0 for m in memories]
        return file, []
    return None, []


def _copy_into(file: MemoryFile, offset: int, data: Any) -> Any:  # noqa: ANN401
    if isinstance(data, np.ndarray):
        array = np.frombuffer(file, data.dtype, data.size, offset).reshape(data.shape)
        array[...] = data
        return array
    if not data.numel():
        return data.detach().clone()
    # Each has a storage of its own, or checkpoints would take them for one tensor.
    flat = sys.modules["torch"].frombuffer(
        file, dtype=data.dtype, count=data.numel(), offset=offset
    )
    return flat.view(data.shape).copy_(data.detach())
