"""What each tensor costs, in models whose weights cost next to nothing."""

import argparse
import statistics
import sys
import time

import torch

import unstick
from harness import sidecar

ELEMENTS = 16
# Seconds to register, and to sync.
TARGETS = {1_000: (None, 0.005), 100_000: (2.0, 0.1)}


def measure(count: int, rounds: int) -> tuple[float, float, float]:
    """The seconds of the first publish, of a sync, and of a sync from plain dicts."""
    masters = torch.randn(count, ELEMENTS) * 0.02
    served = torch.zeros(count, ELEMENTS, dtype=torch.bfloat16)
    names = [f"model.layers.{i // 1000}.experts.{i % 1000}.weight" for i in range(count)]
    plain = [dict(zip(names, rows, strict=True)) for rows in (masters, served)]
    with (
        sidecar() as (address, _),
        unstick.Publisher(address) as publisher,
        unstick.Subscriber(address) as subscriber,
        unstick.Client(address) as client,
    ):
        start = time.perf_counter()
        source = unstick.Prepared(plain[0])
        publisher.publish(source, 0)
        registering = time.perf_counter() - start
        target = unstick.Prepared(plain[1])
        subscriber.load_into(target)

        seconds = []
        for step, pair in enumerate([[source, target]] * rounds + [plain] * 3, 1):
            masters += 1e-3
            client.alarms()  # The last version's sums are done, as after a training step.
            start = time.perf_counter()
            publisher.publish(pair[0], step)
            subscriber.load_into(pair[1])
            seconds.append(time.perf_counter() - start)
    if not torch.allclose(served.float(), masters, rtol=2**-7, atol=0):
        sys.exit("the weights did not arrive")
    return registering, statistics.median(seconds[:rounds]), statistics.median(seconds[rounds:])


def judged(seconds: float, target: float | None) -> str:
    text = f"{seconds * 1000:.1f} ms"
    if target is None:
        return text
    return f"{text} ({target * 1000:g}, {'met' if seconds < target else 'MISSED'})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", type=int, nargs="+", default=[1_000, 10_000, 100_000])
    parser.add_argument("--rounds", type=int, default=21)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    lines = [f"{'tensors':>8}  {'first publish (target)':28}{'sync (target)':28}from plain dicts"]
    for count in arguments.tensors:
        *figures, plain = measure(count, arguments.rounds)
        cells = map(judged, figures, TARGETS.get(count, (None, None)))
        lines.append(f"{count:8}  {''.join(f'{cell:28}' for cell in cells)}{judged(plain, None)}")
    print(report := "\n".join(lines))
    return int("MISSED" in report)


if __name__ == "__main__":
    sys.exit(main())
