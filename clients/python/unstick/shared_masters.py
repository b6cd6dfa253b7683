"""Masters in memory that a sidecar on the CPU reads in place."""

import dataclasses
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from fcntl import F_ADD_SEALS, F_SEAL_GROW, F_SEAL_SHRINK, fcntl
from typing import Any, TypeVar, cast

import numpy as np

from unstick._memory import Memory
from unstick._native import HOST, host_buffer
from unstick._shards import Shards
from unstick.errors import ExhaustedError, RefusedError
from unstick.shard import Shard

Value = TypeVar("Value")

_ALIGNMENT = 64


class MemoryFile(mmap.mmap):
    """It lives for as long as any tensor in it."""

    descriptor: int
    address: int


_files: "weakref.WeakSet[MemoryFile]" = weakref.WeakSet()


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
    sizes = [-(-m.elements * m.element_size // _ALIGNMENT) * _ALIGNMENT for m in originals]
    file = _allocate(sum(sizes) + _ALIGNMENT)
    offsets = np.cumsum([0, *sizes]).tolist()
    copies = {
        memory: _copy_into(file, offset, data)
        for (memory, data), offset in zip(originals.items(), offsets, strict=False)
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
    memories = [memory for _, memory, _ in shards.entries] if _files else []
    for file in list(_files):
        inside = range(file.address, file.address + len(file))
        if not any(m.elements and m.address in inside for m in memories):
            continue
        if all(not m.elements or (m.address in inside and m.strides is None) for m in memories):
            return file, [m.address - file.address if m.elements else 0 for m in memories]
        return file, []
    return None, []


def _allocate(size: int) -> MemoryFile:
    descriptor = -1
    try:
        descriptor = os.memfd_create("unstick-masters", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.posix_fallocate(descriptor, 0, size)  # A shortage is then an error, not a SIGBUS.
        fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW)
        file = MemoryFile(descriptor, size)
    except OSError as error:
        if descriptor >= 0:
            os.close(descriptor)
        raise ExhaustedError(f"cannot allocate {size} bytes of shared memory: {error}") from None
    file.descriptor, file.address = descriptor, host_buffer(file).address
    weakref.finalize(file, os.close, descriptor)
    _files.add(file)
    return file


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
