"""The kernels on awkward shapes and alignments. As a script, it is what the sanitizer watches."""

import sys

import torch

import unstick
from support.torch_ranks import same


def any_masters(count):
    """Any bits at all: subnormals, values near overflow, infinities and NaNs."""
    generator = torch.Generator().manual_seed(count)
    bits = torch.randint(-(2**31), 2**31, (count,), generator=generator)
    return bits.to(torch.int32).view(torch.float32)


def run_workload(device):
    shapes = [(1, 1, 0), (1, 70_001, 3), (3, 8, 0), (129, 257, 1), (64, 1024, 0), (2, 140_000, 0)]
    for rows, columns, skip in shapes:
        masters = any_masters(rows * columns + skip)
        if columns > 100_000:  # Ordinary values, for the hot loops.
            masters = masters.nan_to_num(0.0, 1.0, -1.0).clamp(-1, 1)
        results = []
        for where in ("cpu", device):
            part = masters.to(where)[skip:].view(rows, columns)
            out = torch.empty(rows, columns, dtype=torch.bfloat16, device=where)
            shard = unstick.Shard(part, (rows + 2, columns + 8 + skip), offset=(1, 8 + skip))
            unstick.round_into(out, shard, name="w", step=2**40 + 1, seed=7)
            views = [out, out.T, out[:, ::3], out[:, 8:], part.T, part.view(torch.uint8)[:, 1:]]
            results.append((out, [unstick.digest(view) for view in views]))
        assert same(results[0][0], results[1][0]), (rows, columns)
        assert results[0][1] == results[1][1], (rows, columns)


if __name__ == "__main__":
    run_workload(torch.device(sys.argv[1]))
