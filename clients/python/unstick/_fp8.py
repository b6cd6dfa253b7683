"""fp8 weights as the bf16 values that they stand for, with no memory beside those."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from unstick import _native
from unstick._shards import Shards
from unstick.errors import RefusedError

if TYPE_CHECKING:
    import torch

EXPONENTS = range(-100, 120)
NO_OTHERS = "!*"
"""As a pattern of `quantize`, it leaves only the tensors that `exponents` names."""
_GPU_CHUNK = 1 << 24


def check_exponent(what: str, exponent: object) -> int:
    if not isinstance(exponent, int) or isinstance(exponent, bool) or exponent not in EXPONENTS:
        span = f"from {EXPONENTS[0]} to {EXPONENTS[-1]}"
        raise RefusedError(f"{what} must be a whole number {span}, not {exponent!r}")
    return exponent


def check_exponents(exponents: object) -> dict[str, int]:
    if not isinstance(exponents, Mapping) or not all(isinstance(name, str) for name in exponents):
        raise RefusedError("exponents must be a mapping from tensors' names to whole numbers")
    return {name: check_exponent(f"the exponent of {name!r}", e) for name, e in exponents.items()}


def bytes_within(values: "torch.Tensor") -> "torch.Tensor":
    """Where the e4m3 bytes wait for `widen`: in the second half of these contiguous bf16 values."""
    import torch

    return values.view(-1).view(torch.float8_e4m3fn)[values.numel() :].view(values.shape)


def widen(tensors: Sequence[tuple["torch.Tensor", int]]) -> None:
    """Turns the `bytes_within` each into its values, at its exponent. It has finished on return."""
    import torch

    on_host = [(values, e) for values, e in tensors if values.is_cpu and values.numel()]
    shards = Shards({str(at): values for at, (values, _) in enumerate(on_host)}, writable=True)
    _native.widen(shards, [on_host[int(name)][1] for name, _, _ in shards.entries])
    for device in {values.device for values, _ in tensors if not values.is_cpu}:
        # The caller's stream may hold a collective with a rank that is waiting for this call.
        stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(stream):
            for values, exponent in tensors:
                if values.device == device:
                    widen_by_pytorch(values, exponent)
        stream.synchronize()


def widen_by_pytorch(values: "torch.Tensor", exponent: int, chunk: int = _GPU_CHUNK) -> None:
    flat = values.detach().view(-1)
    for part, codes in zip(flat.split(chunk), bytes_within(flat).split(chunk), strict=True):  # type: ignore[no-untyped-call]
        part.copy_(codes.clone()).mul_(2.0**exponent)
