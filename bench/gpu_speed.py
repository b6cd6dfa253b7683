"""The kernels on a GPU, beside a device-to-device copy and PyTorch's cast.

The contenders take turns in one run, on tensors far larger than the cache. Bytes are those read
plus those written. Each time runs from the call to the end of its work, on the host's clock.
The fused pass reads the previous version to count changes, which a run's first pass cannot.
Packing is timed by `unstick doctor --gpu`, since only a sidecar does it.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import numpy as np
import torch

from unstick import _native
from unstick._shards import Shards
from unstick.records import mode_number

TARGET = 0.9  # Of the copy's bytes per second, for the fused pass.
ROUNDS = 21


def contenders(device: torch.device, weights: int) -> dict[str, tuple[int, Callable[[], object]]]:
    """The bytes that each moves for one weight, and its work."""
    masters = 0.02 * torch.randn(weights, device=device)
    copy, previous, out = torch.empty_like(masters), masters.bfloat16(), masters.bfloat16()
    shards, tally = Shards({"w": masters}, writable=False), np.zeros(7, np.uint64)
    rounding = _native.Rounding(b"w", 0, mode_number("stochastic"), 1, 7)

    def fused(against: int | None) -> None:
        _native.round_shard(shards, rounding, out.data_ptr(), previous=against, tally=tally)

    results = Shards({"w": out}, writable=False)
    stream = np.array([(0, weights, 4)], np.uint64)
    ring = _native.Buffer(copy.data_ptr(), copy.nbytes, shards.gpu, copy)

    return {
        "device copy": (8, lambda: copy.copy_(masters)),
        "PyTorch cast": (6, lambda: out.copy_(masters)),
        "fused pass": (8, lambda: fused(previous.data_ptr())),
        "first pass": (6, lambda: fused(None)),
        "digest": (2, lambda: _native.digests(results)),
        "copy to ring": (8, lambda: _native.gather(shards, stream, 0, ring)),
    }


def measure(device: torch.device, weights: int) -> dict[str, dict[str, float]]:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    work = contenders(device, weights)
    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(1 + ROUNDS):
        for name, (_, run) in work.items():
            start = now()
            run()
            times[name].append(now() - start)
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    rates = {name: work[name][0] * weights / medians[name] for name in work}
    return {
        name: {
            "gb_per_s": rates[name] / 1e9,
            "of_copy": rates[name] / rates["device copy"],
            "ms_for_7b": medians[name] * 7e12 / weights,
        }
        for name in work
    }


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--weights", type=int, help="default: what fits in 60%% of the memory")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    on_gpu = arguments.device.type == "cuda"
    if arguments.weights is None:
        arguments.weights = torch.cuda.mem_get_info(arguments.device)[0] // 20 if on_gpu else 10**6
    figures = measure(arguments.device, arguments.weights)
    missed = on_gpu and figures["fused pass"]["of_copy"] < TARGET
    if arguments.json:
        print(json.dumps(figures))
        return missed
    print(
        f"{arguments.weights:,} weights on",
        torch.cuda.get_device_name(arguments.device) if on_gpu else "the CPU",
    )
    for name, row in figures.items():
        print(
            f"{name:<14}{row['gb_per_s']:8.0f} GB/s{row['of_copy']:6.2f} of the copy"
            f"{row['ms_for_7b']:9.1f} ms for 7 B weights"
        )
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
