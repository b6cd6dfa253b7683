"""A subscriber with its weights."""

import time

import ml_dtypes
import numpy as np

import unstick
from seeded_trainer import Shapes

from .bits import Hashes, hash_of
from .model import Cut


class Engine:
    def __init__(self, address: str, name: str, shapes: Shapes, cut: Cut) -> None:
        # Ones and not zeros, so that the pages are there before the first load.
        self._weights = {
            tensor: np.ones(shape, ml_dtypes.bfloat16)
            for tensor, shape in cut.shapes(shapes).items()
        }
        shards = {}
        for tensor, shape in shapes.items():
            offset = [side.start for side in cut.box(tensor, shape)]
            shards[tensor] = unstick.Shard(self._weights[tensor], shape, offset=offset)
        self._targets = unstick.Prepared(shards)
        self._subscriber = unstick.Subscriber(address, name=name, transport="shared", lease=600)

    def load(self) -> float:
        """Waits for a newer version. When the sidecar had acknowledged it."""
        self._subscriber.load_into(self._targets, newer_than=self._subscriber.held)
        return time.monotonic()

    def hashes(self) -> Hashes:
        return {name: hash_of(weights) for name, weights in self._weights.items()}

    def close(self) -> None:
        self._subscriber.close()
