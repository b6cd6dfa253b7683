"""Rounding and digests in this process, to the same bits as a sidecar's."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from unstick import _checks, _fp8, _native
from unstick._memory import DTYPE_NAMES, mark_written
from unstick._shards import Shards
from unstick.errors import RefusedError
from unstick.records import Format, Mode, format_number, mode_number
from unstick.shard import Array, Shard
from unstick.v1 import model_pb2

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
    format: Format = "bf16",
    exponent: int | None = None,
) -> int | None:
    """Rounds contiguous float32 `masters` into contiguous bfloat16 `out`, of the same shape.

    In mode "fp16", `out` is float16, and an overflow gives an infinity. A NaN or an infinity
    passes through. Of tied names, `name` must be the last by bytes.
    On a GPU it runs after the work on PyTorch's current stream, and has finished on return.

    In format "fp8", `out` is float8_e4m3fn or uint8 for the bytes, or a bfloat16 PyTorch tensor
    for their values, and what is not finite gives a NaN. It returns the `exponent`. That is by
    default the least that a whole tensor allows, so later steps of a run must give the first one's.
    """
    source = Shards({name: masters}, writable=False)
    if len(source) != 1:
        raise RefusedError(f"tensor {name!r}: round one shard at a time")
    served = Shards({name: out}, writable=True)
    memory, target = source.entries[0][1], served.entries[0][1]
    if memory.gpu != target.gpu:
        raise RefusedError(f"tensor {name!r}: masters and out must be on one device")
    fp8 = format_number(format) == model_pb2.FORMAT_FP8
    if fp8 and mode == "fp16":
        raise RefusedError("mode fp16 has no meaning in format fp8")
    if exponent is not None and not fp8:
        raise RefusedError("exponent applies only to format fp8")
    dtype = "float8_e4m3fn" if fp8 else "float16" if mode == "fp16" else "bfloat16"
    given = DTYPE_NAMES[target.dtype]
    as_values = fp8 and given == "bfloat16" and bool(served.torch_tensors)
    fits = given == dtype or as_values or (fp8 and given == "uint8")
    if DTYPE_NAMES[memory.dtype] != "float32" or not fits:
        where = "format fp8" if fp8 else f"mode {mode}"
        raise RefusedError(f"tensor {name!r}: masters must be float32, and out {dtype} in {where}")
    if memory.extents != target.extents or memory.strides or target.strides:
        raise RefusedError(f"tensor {name!r}: masters and out must be contiguous, of one shape")
    if (
        -target.element_size * memory.elements
        < target.address - memory.address
        < 4 * memory.elements
    ):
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
    if fp8:
        rounding.fp8, rounding.exponent = 1, _exponent_of(source, exponent)
    _native.round_shard(source, rounding, target.address + as_values * memory.elements)
    if as_values:
        _fp8.widen([(cast("torch.Tensor", out), rounding.exponent)])
    mark_written(served.torch_tensors)
    return rounding.exponent if fp8 else None


def _exponent_of(masters: Shards, given: int | None) -> int:
    name, memory, place = masters.entries[0]
    if given is None and memory.elements != math.prod(place.shape):
        raise RefusedError(f"tensor {name!r}: a shard needs the exponent= of its whole tensor")
    exponent = _native.exponents(masters)[0] if given is None else given
    return _fp8.check_exponent(f"the exponent of {name!r}", exponent)
