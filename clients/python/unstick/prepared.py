"""Tensors that are described once, since a model may have very many."""

import operator
import sys
from collections.abc import Iterator, Mapping, Sequence

from unstick._shards import Shards, no_collection
from unstick.shard import Array, Shard, Tensors

_DTYPE = operator.attrgetter("dtype")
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


class Describer:
    """Describes one endpoint's tensors, and quickly if they are whole and as in the last call."""

    def __init__(self, *, writable: bool) -> None:
        self._writable = writable
        self._last: tuple[object, Shards] | None = None  # It keeps no tensor alive.

    def describe(self, tensors: Tensors) -> Shards:
        if isinstance(tensors, Prepared):
            return tensors._describe(writable=self._writable)
        last, self._last = self._last, None
        values: list[object] = list(tensors.values()) if isinstance(tensors, dict) else []
        if (traits := _traits_of(values)) is None:
            return Shards(tensors, writable=self._writable)
        traits.append(list(tensors))
        if last is not None and last[0] == traits:
            shards = last[1].with_owners(values)
            shards.follow_streams()
        else:
            shards = Shards(tensors, writable=self._writable)
        self._last = traits, shards.with_owners([])
        return shards


def _traits_of(values: list[object]) -> list[list[object]] | None:
    """All that a description rests on, if they are plain and contiguous PyTorch tensors."""
    torch = sys.modules.get("torch")
    if not torch or not values or not set(map(type, values)) <= {torch.Tensor, torch.nn.Parameter}:
        return None
    kind = torch.Tensor
    getters = kind.is_contiguous, kind.data_ptr, kind.size, kind.is_neg, kind.is_conj, _DTYPE
    try:
        with no_collection():
            traits = [list(map(getter, values)) for getter in getters]
    except RuntimeError:  # Such as sparse ones, which Shards refuses by name.
        return None
    return traits if all(traits[0]) else None


def _places_of(shards: Shards) -> object:
    if not (tensors := shards.torch_tensors):
        return None
    data_ptr = sys.modules["torch"].Tensor.data_ptr
    return list(map(data_ptr, tensors)), list(map(_NBYTES, tensors))
