"""The trainer's ranks, and how they agree. Every method is collective."""

import contextlib
import json
import weakref
from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.distributed_c10d import _get_process_group_store

from unstick.errors import RefusedError, UnstickError

_made: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()


def _gloo_beside(group: dist.ProcessGroup) -> object:
    """Not `new_group`: it numbers groups, so ranks that took no part would hang at their next."""
    _made[group] = _made.get(group, 0) + 1
    store = PrefixStore(f"unstick/{_made[group]}", _get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size())


def _kinds_under(base: type[UnstickError]) -> dict[str, type[UnstickError]]:
    kinds = {base.__name__: base}
    for kind in base.__subclasses__():
        kinds |= _kinds_under(kind)
    return kinds


class Ranks:
    """Talks over a Gloo group of its own, so it never comes between the trainer's collectives."""

    def __init__(self, group: dist.ProcessGroup | None, *, alone: bool = False) -> None:
        running = not alone and dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank(group) if running else 0
        self.size = dist.get_world_size(group) if running else 1
        if self.rank < 0:
            raise RefusedError("this rank is not in the process_group that it gave")
        self._gloo: Any = None
        if self.size > 1:
            self._gloo = _gloo_beside(cast(dist.ProcessGroup, group or dist.group.WORLD))

    def close(self) -> None:
        self._gloo = None

    def gather(self, value: object) -> list[Any]:
        """As JSON, since anyone on the network could feed a pickle to Gloo. Tuples become lists."""
        text = json.dumps(value)
        if self.size == 1:
            return [json.loads(text)]
        mine = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        sizes = torch.zeros(self.size, dtype=torch.int64, device="cpu")
        sizes[self.rank] = len(mine)
        self.combine(sizes)
        data = torch.zeros(int(sizes.sum()), dtype=torch.uint8, device="cpu")
        parts = torch.split(data, sizes.tolist())
        parts[self.rank].copy_(mine)
        self.combine(data)
        return [json.loads(part.numpy().tobytes()) for part in parts]

    def combine(self, data: torch.Tensor) -> None:
        """Bitwise or, in place, of a tensor in host memory."""
        if self.size > 1:
            self._gloo.allreduce([data.view(-1).view(torch.uint8)], dist.ReduceOp.BOR).wait()

    def any(self, *flags: bool) -> list[bool]:
        data = torch.tensor(flags, device="cpu")
        self.combine(data)
        return data.tolist()

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.failures(error)
            raise
        if failures := self.failures(None):
            rank, first = next(iter(failures.items()))
            raise type(first)(f"on rank {rank}: {first}")

    def failures(self, error: BaseException | None) -> dict[int, UnstickError]:
        if not self.any(error is not None)[0]:
            return {}
        if error is not None and not isinstance(error, UnstickError):
            error = UnstickError(repr(error))
        kinds = _kinds_under(UnstickError)
        told = self.gather(None if error is None else (type(error).__name__, str(error)))
        return {
            rank: kinds.get(one[0], UnstickError)(one[1]) for rank, one in enumerate(told) if one
        }

    def from_first(self, compute: Callable[[], object]) -> Any:  # noqa: ANN401
        """What `compute` raises on rank 0, or returns there, as by `gather`."""
        with self.together():
            value = compute() if self.rank == 0 else None
        return self.gather(value)[0]
