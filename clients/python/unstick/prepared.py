"""Tensors that are described once, for models with very many."""

import operator
import sys
from collections.abc import Iterator, Mapping, Sequence

from unstick._shards import Shards
from unstick.shard import Array, Shard, Tensors

_NBYTES = operator.attrgetter("nbytes")


class Prepared(Mapping[str, Array | Shard | Sequence[Shard]]):
    """A fixed copy of a mapping of tensors, which `publish` and `load_into` describe only once.

    A PyTorch tensor that gets other memory, as by `to` or `.data =`, is described anew. While it
    keeps its memory, its shape, strides and dtype must stay as they are.
    """

    def __init__(self, tensors: Tensors) -> None:
        shards = Shards(tensors, writable=False)
        self._tensors = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in tensors.items()
        }
        self._shards, self._places = shards, _places_of(shards)

    def __getitem__(self, name: str) -> Array | Shard | Sequence[Shard]:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __reduce__(self) -> tuple[type["Prepared"], tuple[Tensors]]:
        """A copy must not inherit the addresses."""
        return Prepared, (self._tensors,)

    def _describe(self, *, writable: bool) -> Shards:
        shards = self._shards
        if shards.has_cuda_arrays or _places_of(shards) != self._places:
            shards = self._shards = Shards(self._tensors, writable=False)
            self._places = _places_of(shards)
        if writable:
            shards.check_writable()
        shards.follow_streams()
        return shards


def shards_of(tensors: Tensors, *, writable: bool) -> Shards:
    if isinstance(tensors, Prepared):
        return tensors._describe(writable=writable)
    return Shards(tensors, writable=writable)


def _places_of(shards: Shards) -> object:
    if not (tensors := shards.torch_tensors):
        return None
    data_ptr = sys.modules["torch"].Tensor.data_ptr
    return list(map(data_ptr, tensors)), list(map(_NBYTES, tensors))
