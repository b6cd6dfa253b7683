"""Cheap values that change when tensors do."""

from collections.abc import Iterable

import torch

_SAMPLES = 64
_MOST_READ_WHOLE = 4096


def sample_of(local: torch.Tensor) -> torch.Tensor:
    count = min(local.numel(), _SAMPLES)
    if not local.is_contiguous():
        local = local.contiguous()
    return local.as_strided((count,), (max((local.numel() - 1) // max(count - 1, 1), 1),))


@torch.no_grad()
def bytes_of(vectors: Iterable[torch.Tensor]) -> list[bytes]:
    """With one wait for the GPU for each dtype."""
    groups: dict[object, list[torch.Tensor]] = {}
    for vector in vectors:
        groups.setdefault((vector.device, vector.dtype), []).append(vector)
    return [torch.cat(one).view(torch.uint8).cpu().numpy().tobytes() for one in groups.values()]


def mark_of_values(tensors: Iterable[torch.Tensor]) -> object:
    """All of a small tensor, and a sample and the version counter of a large one."""
    values, counters = [], []
    for tensor in tensors:
        if tensor.numel() <= _MOST_READ_WHOLE:
            values.append(tensor.detach().reshape(-1))
        else:
            values.append(sample_of(tensor.detach()))
            counters.append(0 if tensor.is_inference() else tensor._version)
    return bytes_of(values), counters
