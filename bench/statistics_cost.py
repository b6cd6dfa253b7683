"""What the statistics add to a publish and to a sidecar's memory, beside one with no sample."""

import argparse
import contextlib
import itertools
import statistics
import sys
import time

import torch

import unstick
from harness import MIB, peak_bytes, sidecar, smollm2_shapes

TIME_TARGET = 0.05
MEMORY_TARGET = 0.01
STEPS = 3  # In a row, so that a version's sums compete with the next publish.


def verdict(share: float, target: float) -> str:
    return f"target {target:.0%}, {'met' if share < target else 'MISSED'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30, help="30 is SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=41)
    arguments = parser.parse_args()
    shapes = smollm2_shapes(arguments.layers)
    first = {name: torch.randn(shape) * 0.02 for name, shape in shapes.items()}
    versions = [first, {name: w + torch.randn_like(w) * 1e-6 for name, w in first.items()}]
    size = sum(w.nbytes for w in first.values())

    seconds: list[list[float]] = [[], []]
    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(sidecar(*flags)) for flags in (["--sample-every", "0"], [])]
        publishers = [stack.enter_context(unstick.Publisher(address)) for address, _ in pair]
        clients = [stack.enter_context(unstick.Client(address)) for address, _ in pair]
        steps = [itertools.count(), itertools.count()]
        for turn in range(1 + arguments.rounds):
            for side in (turn % 2, 1 - turn % 2):
                start = time.perf_counter()
                for step in itertools.islice(steps[side], STEPS):
                    publishers[side].publish(versions[step % 2], step)
                clients[side].alarms()  # Waits until the last version's figures are stored.
                seconds[side].append((time.perf_counter() - start) / STEPS)
        memory = peak_bytes(pair[1][1]) - peak_bytes(pair[0][1])
        sampled = clients[1].stats()["model/sampled"]

    without, with_sample = (one[1:] for one in seconds)
    added = [b / a - 1 for a, b in zip(without, with_sample, strict=True)]
    low, share, high = statistics.quantiles(added, n=4)
    print(f"{size / MIB:.1f} MiB of masters, of which {sampled:.0f} weights are sampled.\n")
    print(f"a publish with no sample    {statistics.median(without) * 1000:.1f} ms")
    print(f"with the default sample     {statistics.median(with_sample) * 1000:.1f} ms")
    print(f"time added                  {share:.1%} ({low:.1%} to {high:.1%}), ", end="")
    print(verdict(share, TIME_TARGET))
    print(f"memory added                {memory / MIB:.1f} MiB, {memory / size:.2%}, ", end="")
    print(verdict(memory / size, MEMORY_TARGET))
    return 0 if share < TIME_TARGET and memory / size < MEMORY_TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
