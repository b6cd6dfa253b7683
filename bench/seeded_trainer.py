"""A trainer rank with seeded masters, which needs no PyTorch."""

import time
import zlib

import numpy as np
from numpy.typing import NDArray

import unstick

Shapes = dict[str, tuple[int, ...]]


def masters_of(name: str, shape: tuple[int, ...]) -> NDArray[np.float32]:
    """They lie between bf16 values, so each step's rounding changes every tensor."""
    random = np.random.default_rng(zlib.crc32(name.encode()))
    return (random.random(shape, np.float32) - np.float32(0.5)) * np.float32(0.07)


class SeededTrainer:
    """It holds its share of each tensor's rows, as under FSDP2."""

    def __init__(self, address: str, shapes: Shapes, rank: int = 0, world_size: int = 1) -> None:
        shards = {}
        for name, shape in shapes.items():
            first, end = (shape[0] * n // world_size for n in (rank, rank + 1))
            offset = [first] + [0] * (len(shape) - 1)
            shards[name] = unstick.Shard(masters_of(name, shape)[first:end], shape, offset=offset)
        self._masters = unstick.Prepared(shards)
        self._publisher = unstick.Publisher(address, rank=rank, world_size=world_size)

    def publish(self, step: int) -> float:
        """When it began, by a clock that all namespaces share."""
        start = time.monotonic()
        self._publisher.publish(self._masters, step)
        return start

    def train(self, step: int, step_seconds: float, seconds: float) -> tuple[int, float]:
        """Sleeps and publishes in turn. The versions, and the share of the time in `publish`."""
        start, publishing, versions = time.monotonic(), 0.0, 0
        while time.monotonic() - start < seconds:
            time.sleep(step_seconds)
            began = self.publish(step + versions)
            publishing += time.monotonic() - began
            versions += 1
        return versions, publishing / (time.monotonic() - start)

    def close(self) -> None:
        self._publisher.close()
