"""Makes masters, changes them, and checks what arrived."""

import random

import torch

from .case import Case

Weights = dict[str, torch.Tensor]

# Shorter than any row, so a sample has some of each. A prime, so it has some of each column.
STRIDE = 509


def random_masters(case: Case) -> Weights:
    # Drawing a billion numbers would take longer than a round, so tensors share a pool of them.
    sizes = {name: torch.Size(shape).numel() for name, shape in case.shapes.items()}
    spare = 1 << 20
    pool = torch.randn(max(sizes.values()) + spare, device=case.device).mul_(0.02)
    return {
        name: pool.narrow(0, random.randrange(spare), size).view(case.shapes[name]).clone()
        for name, size in sizes.items()
    }


def change(masters: Weights) -> None:
    """By several bf16 steps, so that nothing can be skipped and a stale weight fails the check."""
    step = random.choice((-1, 1)) * random.uniform(1e-3, 2e-3)
    for tensor in masters.values():
        tensor.add_(step)


def sample(weights: Weights, start: int) -> torch.Tensor:
    return torch.cat([one.view(-1)[start::STRIDE] for one in weights.values()]).float().cpu()


def are_rounded(served: torch.Tensor, masters: torch.Tensor) -> bool:
    """Whether each is one of the two bf16 values around its master, as any rounding leaves it."""
    steps = (served.view(torch.int32) >> 16) - (masters.view(torch.int32) >> 16)
    return bool(((steps == 0) | (steps == 1)).all())
