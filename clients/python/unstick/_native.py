"""The kernels' C library. Its calls release the GIL."""

import ctypes
import functools
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from unstick._shards import Shards
from unstick.errors import UnstickError

Numbers: TypeAlias = np.ndarray[Any, np.dtype[np.uint64]]
Bytes: TypeAlias = np.ndarray[Any, np.dtype[np.uint8]]

_ABI_VERSION = 1
_PATH = Path(__file__).with_name("libunstick_kernels_c.so")


class Rounding(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("seed", ctypes.c_uint64),
        ("mode", ctypes.c_uint64),
        ("redraw_every", ctypes.c_uint64),
        ("step", ctypes.c_uint64),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        raise UnstickError(f"cannot load the kernels; `make` builds them: {error}") from None
    if library.unstick_abi_version() != _ABI_VERSION:
        raise UnstickError(f"{_PATH} is from another release: run `make`")
    pointer, number, threads = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
    library.unstick_cpu_target.restype = ctypes.c_char_p
    library.unstick_gather.argtypes = (pointer, pointer, number, number, pointer, number)
    library.unstick_scatter.argtypes = (pointer, number, pointer, number, pointer, number, threads)
    library.unstick_digest.argtypes = (pointer, number, pointer, threads)
    library.unstick_round.argtypes = (pointer, pointer, pointer, pointer, pointer, threads)
    if library.unstick_cpu_target() is None:
        raise UnstickError("the kernels fail their self-check on this processor")
    return library


def cpu_target() -> str:
    return str(_library().unstick_cpu_target().decode())


def gather(shards: Shards, entries: Numbers, offset: int, chunk: Bytes) -> None:
    """Fills `chunk` with the shards' stream, from `offset` on."""
    table = shards.table.ctypes.data
    _library().unstick_gather(
        table, entries.ctypes.data, len(shards), offset, chunk.ctypes.data, chunk.size
    )


def scatter(shards: Shards, pieces: Numbers, buffer: Bytes) -> None:
    table = shards.table.ctypes.data
    if not _library().unstick_scatter(
        table, len(shards), pieces.ctypes.data, len(pieces), buffer.ctypes.data, buffer.size, 0
    ):
        raise UnstickError("the sidecar sent a piece that is out of bounds")


def digests(shards: Shards) -> bytes:
    """16 bytes for each shard."""
    result = ctypes.create_string_buffer(16 * len(shards))
    _library().unstick_digest(shards.table.ctypes.data, len(shards), result, 0)
    return result.raw


def round_shard(
    masters: Shards,
    rounding: Rounding,
    served: int,
    *,
    previous: int | None = None,
    tally: Numbers | None = None,
    threads: int = 0,
) -> None:
    """Rounds one packed shard. With `tally`, this is the sidecar's fused pass."""
    counts = None if tally is None else tally.ctypes.data
    _library().unstick_round(
        masters.table.ctypes.data, ctypes.byref(rounding), served, previous, counts, threads
    )
