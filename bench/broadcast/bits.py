"""What each engine must hold, worked out with no sidecar."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

import unstick
from seeded_trainer import Shapes, masters_of

from .model import Cut

Hashes = dict[str, int]


class WrongResultError(Exception):
    pass


def hash_of(weights: NDArray[Any]) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(weights).view(np.uint8).data)


class Reference:
    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self._masters = {name: masters_of(name, shape) for name, shape in shapes.items()}
        self._hashes: dict[tuple[int, Cut], Hashes] = {}

    def check(self, step: int, held: Iterable[tuple[Cut, Hashes]]) -> None:
        for cut, hashes in held:
            before = self._expected(step - 1, cut)
            for name, expected in self._expected(step, cut).items():
                if hashes[name] != expected:
                    raise WrongResultError(f"an engine has wrong bits in {name} at step {step}")
                if expected == before[name]:
                    raise WrongResultError(f"{name} did not change at step {step}, so is not sent")

    def _expected(self, step: int, cut: Cut) -> Hashes:
        if (step, cut) not in self._hashes:
            hashes = self._hashes[step, cut] = {}
            for name, masters in self._masters.items():
                served = np.empty(masters.shape, ml_dtypes.bfloat16)
                unstick.round_into(served, masters, name=name, step=step)
                hashes[name] = hash_of(served[cut.box(name, masters.shape)])
        return self._hashes[step, cut]
