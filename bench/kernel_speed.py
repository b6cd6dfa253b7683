"""The CPU kernels beside PyTorch's cast: one core, weights far larger than the cache, one run."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from unstick import _native
from unstick._shards import Shards
from unstick.records import mode_number

BASELINE = "PyTorch copy_, nearest"
# The least share of which other's speed.
TARGETS = {
    "rounding alone": (0.75, BASELINE),
    "fused pass": (0.5, BASELINE),
    "fused pass in fp8": (0.8, "fused pass"),
}


def contenders(count: int) -> dict[str, Callable[[], object]]:
    masters = torch.randn(count, generator=torch.Generator().manual_seed(0)) * 0.02
    served, previous = masters.bfloat16(), masters.bfloat16()
    shards = Shards({"w": masters}, writable=False)
    rounding = _native.Rounding(b"w", 0, mode_number("stochastic"), 1, 7)
    tally = np.zeros(7, np.uint64)
    in_fp8 = _native.Rounding(
        b"w", 0, mode_number("stochastic"), 1, 7, 1, *_native.exponents(shards)
    )

    def fused(how: _native.Rounding) -> None:
        before = previous.data_ptr()
        _native.round_shard(shards, how, served.data_ptr(), previous=before, tally=tally, threads=1)

    return {
        BASELINE: lambda: served.copy_(masters),
        "rounding alone": lambda: _native.round_shard(
            shards, rounding, served.data_ptr(), threads=1
        ),
        "fused pass": lambda: fused(rounding),
        "fused pass in fp8": lambda: fused(in_fp8),
    }


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.split(": ")[1] for line in lines if line.startswith("model name")), "a CPU")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=int, default=1 << 28)
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)

    work = contenders(arguments.weights)
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + arguments.rounds):
        for name, run in work.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)

    print(f"{arguments.weights:,} weights on one core of {processor()} ({_native.cpu_target()}),")
    print(f"PyTorch {torch.__version__}; medians of {arguments.rounds} interleaved rounds\n")
    print(f"{'':24}G weights/s   ratio (quartiles)      target")
    all_met = True
    for name, times in seconds.items():
        line = f"{name:24}{arguments.weights / statistics.median(times[1:]) / 1e9:11.2f}"
        if name in TARGETS:
            least, other = TARGETS[name]
            ratios = [base / ours for base, ours in zip(seconds[other], times, strict=True)]
            low, median, high = statistics.quantiles(ratios[1:])
            met = median >= least
            all_met &= met
            line += f"   {median:.2f} ({low:.2f} to {high:.2f})    {least:.2f} of {other}:"
            line += " met" if met else " MISSED"
        print(line)
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
