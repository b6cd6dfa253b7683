"""Rounding and digests in this process, to the same bits as a sidecar's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from unstick import _checks, _native
from unstick._memory import DTYPE_NAMES, mark_written
from unstick._shards import Shards
from unstick.errors import RefusedError
from unstick.records import Mode, mode_number
from unstick.shard import Array, Shard

if TYPE_CHECKING:
    import torch

# The longest wait for the work on the caller's stream.
_STREAM_SECONDS = 600


def digest(tensor: Array | Shard | Sequence[Shard]) -> int:
    """The 128-bit digest of a tensor, or of shards. Those add up, modulo 2**128."""
    shards = Shards({"": tensor}, writable=False)
    _native.await_streams(shards, _STREAM_SECONDS)
    return sum(_numbers(_native.digests(shards))) % (1 << 128)


def digests(tensors: Sequence["torch.Tensor"]) -> list[int]:
    """Of each, in one call, which costs far less where they are many."""
    if not tensors:
        return []
    # A GPU would gather a transposed view element by element.
    tensors = [
        one if one.dim() == 0 or one.stride(-1) == 1 else one.contiguous() for one in tensors
    ]
    shards = Shards(
        {"": [Shard(one, one.shape, offset=(0,) * len(one.shape)) for one in tensors]},
        writable=False,
    )
    _native.await_streams(shards, _STREAM_SECONDS)
    return _numbers(_native.digests(shards))


def _numbers(digests: bytes) -> list[int]:
    return [int.from_bytes(digests[at : at + 16], "little") for at in range(0, len(digests), 16)]


def round_into(
    out: Array,
    masters: Array | Shard,
    *,
    name: str,
    step: int,
    seed: int = 0,
    mode: Mode = "stochastic",
    redraw_every: int = 1,
) -> None:
    """Rounds contiguous float32 `masters` into contiguous bfloat16 `out`, of the same shape.

    In mode "fp16", `out` is float16, and an overflow gives an infinity. A NaN or an infinity
    passes through. Of tied names, `name` must be the last by bytes.
    On a GPU it runs after the work on PyTorch's current stream, and has finished on return.
    """
    source = Shards({name: masters}, writable=False)
    if len(source) != 1:
        raise RefusedError(f"tensor {name!r}: round one shard at a time")
    served = Shards({name: out}, writable=True)
    memory, target = source.entries[0][1], served.entries[0][1]
    if memory.gpu != target.gpu:
        raise RefusedError(f"tensor {name!r}: masters and out must be on one device")
    dtype = "float16" if mode == "fp16" else "bfloat16"
    if (DTYPE_NAMES[memory.dtype], DTYPE_NAMES[target.dtype]) != ("float32", dtype):
        raise RefusedError(
            f"tensor {name!r}: masters must be float32, and out {dtype} in mode {mode}"
        )
    if memory.extents != target.extents or memory.strides or target.strides:
        raise RefusedError(f"tensor {name!r}: masters and out must be contiguous, of one shape")
    if -2 * memory.elements < target.address - memory.address < 4 * memory.elements:
        raise RefusedError(f"tensor {name!r}: out overlaps the masters")
    rounding = _native.Rounding(
        _checks.text("name", name).encode(),
        _checks.whole("seed", seed),
        mode_number(mode),
        _checks.whole("redraw_every", redraw_every, least=1),
        _checks.whole("step", step),
    )
    for shards in (source, served):
        _native.await_streams(shards, _STREAM_SECONDS)
    _native.round_shard(source, rounding, target.address)
    mark_written(served.torch_tensors)
