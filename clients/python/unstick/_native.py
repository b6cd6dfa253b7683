"""The kernels' C library, for host memory and GPUs. Its calls release the GIL."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from unstick._pinned import await_pytorch, this_thread
from unstick.errors import UnstickError, from_code

Numbers: TypeAlias = np.ndarray[Any, np.dtype[np.uint64]]

HOST = -1  # In place of a GPU's number.

_ABI_VERSION = 5
DELTA_FORMAT = 1  # What `patch` can apply.
_PATH = Path(__file__).with_name("libunstick_kernels_c.so")


class ShardTable(Protocol):
    """Tensors as the library takes them."""

    table: np.ndarray[tuple[int, int], np.dtype[np.uint64]]
    """One unstick_shard in each row."""
    any_on_host: bool

    def __len__(self) -> int: ...


class Buffer(NamedTuple):
    """Bytes in host memory or on a GPU, which `owner` keeps alive."""

    address: int
    size: int
    gpu: int
    owner: object

    def part(self, offset: int, size: int) -> "Buffer":
        if offset + size > self.size:
            raise UnstickError("the sidecar's ring is too small for its plan")
        return self._replace(address=self.address + offset, size=size)


def host_buffer(source: Any) -> Buffer:  # noqa: ANN401
    array = np.frombuffer(source, np.uint8)
    return Buffer(array.ctypes.data, array.size, HOST, array)


class Rounding(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("seed", ctypes.c_uint64),
        ("mode", ctypes.c_uint64),
        ("redraw_every", ctypes.c_uint64),
        ("step", ctypes.c_uint64),
        ("fp8", ctypes.c_uint64),
        ("exponent", ctypes.c_int64),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(_PATH))
    except OSError as error:
        raise UnstickError(
            f"cannot load the kernels; in a checkout, `make` builds them: {error}"
        ) from None
    if library.unstick_abi_version() != _ABI_VERSION:
        raise UnstickError(f"{_PATH} is from another release: run `make`")

    def check(code: int, *_: object) -> int:
        if code:
            raise from_code(code, library.unstick_last_error().decode(errors="replace"))
        return code

    pointer, number, small = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_int
    for name, arguments in {
        "gpu_uuid": (small, pointer),
        "gpu_of": (pointer, pointer),
        "import": (small, small, number, small, pointer, pointer),
        "await_streams": (pointer, number, ctypes.c_double),
        "gather": (pointer, pointer, number, number, pointer, number, small),
        "scatter": (pointer, number, pointer, number, pointer, number, small),
        "scatter_and_digest": (pointer, number, pointer, number, pointer, number, small, pointer),
        "patch": (pointer, number, pointer, number, pointer, number),
        "digest": (pointer, number, pointer),
        "exponents": (pointer, number, pointer),
        "round": (pointer, pointer, pointer, pointer, pointer, small),
    }.items():
        function = getattr(library, f"unstick_{name}")
        function.argtypes, function.errcheck = arguments, check
    library.unstick_close.argtypes = (pointer,)
    library.unstick_widen.argtypes = (pointer, number, pointer)
    library.unstick_is_quantized.argtypes = (ctypes.c_char_p, number, pointer, number)
    library.unstick_cpu_target.restype = library.unstick_last_error.restype = ctypes.c_char_p
    if library.unstick_cpu_target() is None:
        raise UnstickError("the kernels fail their self-check on this processor")
    return library


def cpu_target() -> str:
    return str(_library().unstick_cpu_target().decode())


@functools.cache
def uuid_of(gpu: int) -> str:
    """The same in every process, whatever CUDA_VISIBLE_DEVICES says. Empty for the host."""
    uuid = ctypes.create_string_buffer(64)
    if gpu != HOST:
        _library().unstick_gpu_uuid(gpu, uuid)
    return uuid.value.decode()


def gpu_of(address: int) -> int:
    gpu = ctypes.c_int()
    _library().unstick_gpu_of(address, ctypes.byref(gpu))
    return gpu.value


class Imported:
    """A sidecar's GPU buffer. Closing it lets the sidecar hand the memory back."""

    def __init__(self, gpu: int, descriptor: int, size: int, *, writable: bool) -> None:
        handle, data = ctypes.c_void_p(), ctypes.c_void_p()
        _library().unstick_import(
            gpu, descriptor, size, writable, ctypes.byref(handle), ctypes.byref(data)
        )
        self.address = data.value or 0
        self.close = weakref.finalize(self, _library().unstick_close, handle)


def await_streams(shards: ShardTable, timeout: float) -> None:
    """Waits for the caller's earlier work on the tensors. It comes before the calls below."""
    if not this_thread.handed_over:
        _library().unstick_await_streams(shards.table.ctypes.data, len(shards), timeout)
    if shards.any_on_host or this_thread.handed_over:
        await_pytorch(timeout)


def gather(shards: ShardTable, entries: Numbers, offset: int, chunk: Buffer) -> None:
    """Fills `chunk` with the shards' stream, from `offset` on."""
    table = shards.table.ctypes.data
    _library().unstick_gather(table, entries.ctypes.data, len(shards), offset, *chunk[:3])


def scatter(shards: ShardTable, pieces: Numbers, buffer: Buffer) -> None:
    table = shards.table.ctypes.data
    _library().unstick_scatter(table, len(shards), pieces.ctypes.data, len(pieces), *buffer[:3])


def scatter_and_digest(shards: ShardTable, pieces: Numbers, buffer: Buffer) -> bytes:
    """`scatter`, and then `digests`. In host memory that is one pass."""
    result = ctypes.create_string_buffer(16 * len(shards))
    _library().unstick_scatter_and_digest(
        shards.table.ctypes.data, len(shards), pieces.ctypes.data, len(pieces), *buffer[:3], result
    )
    return result.raw


def patch(shards: ShardTable, pieces: Numbers, code: bytes) -> None:
    table = shards.table.ctypes.data
    _library().unstick_patch(table, len(shards), pieces.ctypes.data, len(pieces), code, len(code))


def digests(shards: ShardTable) -> bytes:
    """16 bytes for each shard."""
    result = ctypes.create_string_buffer(16 * len(shards))
    _library().unstick_digest(shards.table.ctypes.data, len(shards), result)
    return result.raw


def exponents(shards: ShardTable) -> list[int]:
    """For each shard, the least fp8 exponent that its masters allow."""
    result = (ctypes.c_int64 * len(shards))()
    _library().unstick_exponents(shards.table.ctypes.data, len(shards), result)
    return list(result)


def is_quantized(name: str, dimensions: int, patterns: Sequence[str]) -> bool:
    texts = (ctypes.c_char_p * len(patterns))(*(pattern.encode() for pattern in patterns))
    return bool(_library().unstick_is_quantized(name.encode(), dimensions, texts, len(texts)))


def widen(shards: ShardTable, each_exponent: Sequence[int]) -> None:
    numbers = (ctypes.c_int64 * len(shards))(*each_exponent)
    _library().unstick_widen(shards.table.ctypes.data, len(shards), numbers)


def round_shard(
    masters: ShardTable,
    rounding: Rounding,
    served: int,
    *,
    previous: int | None = None,
    tally: Numbers | None = None,
    threads: int = 0,
) -> None:
    """Rounds one packed shard. With `tally`, or on a GPU, this is the sidecar's fused pass."""
    counts = None if tally is None else tally.ctypes.data
    _library().unstick_round(
        masters.table.ctypes.data, ctypes.byref(rounding), served, previous, counts, threads
    )
