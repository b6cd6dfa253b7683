"""A host copy of one rank's slices, so that a streamed update can be a delta from it."""

import torch

from unstick.engines.rehearsal import LoadPlan
from unstick.errors import WrongWeightsError
from unstick.kernels import digest
from unstick.shard import Shard
from unstick.subscriber import Subscriber


class Mirror:
    def __init__(self, plan: LoadPlan) -> None:
        self.plan = plan
        self._slices = plan.empty_slices("cpu")
        self._at = {
            _place(name, one): one for name, shards in self._slices.items() for one in shards
        }

    def update(self, subscriber: Subscriber, version: int, timeout: float) -> None:
        subscriber.load_part(self._slices, version=version, timeout=timeout, kept=True)

    def fill(self, wanted: dict[str, list[Shard]]) -> None:
        for name, targets in wanted.items():
            sources = [self._at[_place(name, target)] for target in targets]
            for target, source in zip(targets, sources, strict=True):
                _data(target).copy_(_data(source))
            if digest(targets) != digest(sources):
                raise WrongWeightsError(f"tensor {name!r} was damaged on its way from the mirror")


def _place(name: str, shard: Shard) -> object:
    return name, shard.offset, _data(shard).shape


def _data(shard: Shard) -> torch.Tensor:
    assert isinstance(shard.data, torch.Tensor)
    return shard.data
