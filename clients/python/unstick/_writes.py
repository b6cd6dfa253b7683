"""Notices writes to PyTorch tensors, by the counters that autograd keeps."""

import operator
from typing import Any

from unstick._shards import Shards

_COUNTER = operator.attrgetter("_version")


class WriteWatch:
    """It misses what autograd misses, such as a write through `.data` or NumPy."""

    def __init__(self, shards: Shards) -> None:
        self._shards = shards
        self._before = _counters(shards.torch_tensors)

    def written(self) -> str | None:
        """The name of a tensor that has been written to since this was made."""
        shards = self._shards
        now = _counters(shards.torch_tensors)
        if now == self._before:
            return None
        names = (name for name, memory in shards.memories if memory.stream is None)
        return next(name for name, a, b in zip(names, self._before, now, strict=True) if a != b)


def _counters(tensors: list[Any]) -> list[int]:
    try:
        return list(map(_COUNTER, tensors))
    except RuntimeError:  # Those made in inference mode have none.
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]
