"""A host copy of one rank's slices, so that a streamed update can be a delta from it."""

import torch

from unstick.engines.rehearsal import Plan
from unstick.errors import WrongWeightsError
from unstick.kernels import digest
from unstick.shard import Shard, Tensors
from unstick.subscriber import Subscriber


class Mirror:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._slices = plan.empty_slices("cpu")

    def update(self, subscriber: Subscriber, version: int, timeout: float) -> None:
        subscriber.load_part(self._slices, version=version, timeout=timeout, kept=True)

    def fill(self, wanted: Tensors) -> None:
        for name, target in wanted.items():
            source = self._slices[name]
            _data(target).copy_(_data(source))
            if digest(target) != digest(source):
                raise WrongWeightsError(f"tensor {name!r} was damaged on its way from the mirror")


def _data(value: object) -> torch.Tensor:
    data = value.data if isinstance(value, Shard) else value
    assert isinstance(data, torch.Tensor)
    return data
