"""`base + scaling * B @ A`, to the same bits on any device and under any sharding.

A matrix product's bits depend on the order of its sums. So both factors are first rounded to fixed
point, with as many bits as leave every partial sum exact in float64: 24 up to rank 32, 22 at 512.
"""

from dataclasses import dataclass

import torch

from unstick.layout import Box

_ELEMENTS_AT_ONCE = 1 << 22


def _in_fixed_point(factor: torch.Tensor, dim: int) -> torch.Tensor:
    """Relative to the largest value along `dim`, which is the one that is summed over."""
    bits = (53 - (factor.shape[dim] - 1).bit_length()) // 2
    factor = factor.double()
    exponent = torch.frexp(factor.abs().amax(dim, keepdim=True)).exponent
    unit = ((exponent.long() + (1023 - bits)) << 52).view(torch.float64)  # `pow` may be inexact.
    return (factor / unit).round() * unit


@dataclass(frozen=True)
class Update:
    """`scaling * left @ right`."""

    left: torch.Tensor
    right: torch.Tensor
    scaling: float

    @torch.no_grad()
    def add(self, base: torch.Tensor, box: Box, out: torch.Tensor) -> None:
        """`base` and the float32 `out` are that box of the weight."""
        rows, columns = box.slices
        left = _in_fixed_point(self.left[rows].to(base.device), 1)
        right = _in_fixed_point(self.right[:, columns].to(base.device), 0)
        count = max(_ELEMENTS_AT_ONCE // box.extent[1], 1)
        for start in range(0, len(left), count):
            some = slice(start, start + count)
            out[some] = (left[some] @ right).mul_(self.scaling).add_(base[some])

    @torch.no_grad()
    def at(self, indices: torch.Tensor) -> torch.Tensor:
        """Its elements at those flat indices, for statistics."""
        indices, width = indices.to(self.left.device), self.right.shape[1]
        products = self.left[indices // width].float() * self.right.T[indices % width].float()
        return self.scaling * products.sum(1)
