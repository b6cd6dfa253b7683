"""One job: the model's size, its receivers, and where they are."""

import math
import os
from dataclasses import dataclass
from functools import cached_property

import torch

from harness import smollm2_shapes

CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Case:
    scale: float
    receivers: int
    rounds: int
    device: torch.device
    receiver_device: torch.device

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """SmolLM2-135M's, repeated. A fraction shortens every tensor."""
        copies = math.ceil(self.scale)
        return {
            f"{copy}.{name}": (math.ceil(rows * self.scale / copies), *rest)
            for copy in range(copies)
            for name, (rows, *rest) in smollm2_shapes(30).items()
        }

    @property
    def weights(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def colocated(self) -> bool:
        return self.device == self.receiver_device


def enter(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
