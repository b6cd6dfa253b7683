"""A sync between two hosts over a held link, in fp8 beside bf16. It fails on a missed target."""

import argparse
import contextlib
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

import unstick
from broadcast.model import shapes_of
from harness import EXECUTABLE, positive, verdict
from hosts import Hosts, skip_without_namespaces

MOST_TIME = 0.6
_WARM_UPS = 3


def _syncer(
    stack: contextlib.ExitStack,
    addresses: list[str],
    masters: dict[str, torch.Tensor],
    served: unstick.Format,
) -> Callable[[int], float]:
    """Its seconds are from the call of publish until the engine's load is verified."""
    layers = ["[0-9].*"] if served == "fp8" else None
    publisher = stack.enter_context(
        unstick.Publisher(addresses[0], run=served, format=served, quantize=layers)
    )
    engine = stack.enter_context(unstick.Subscriber(addresses[1], run=served, lease=600))
    publisher.publish(masters, 0)
    with unstick.Client(addresses[0], run=served) as client:
        weights = {
            one.name: torch.empty(one.shape, dtype=getattr(torch, one.served_dtype))
            for one in client.manifest()
        }

    def sync(step: int) -> float:
        start = time.monotonic()
        engine.load_into(weights, version=publisher.publish(masters, step))
        return time.monotonic() - start

    return sync


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=positive, default=96, help="of the model in bf16")
    parser.add_argument("--megabits", type=positive, default=200, help="of the link, each second")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--executable", type=Path, default=EXECUTABLE, help="the sidecars'")
    arguments = parser.parse_args()
    skip_without_namespaces("fp8_link")
    shapes = shapes_of(arguments.mebibytes)
    masters = {name: 0.02 * torch.randn(shape) for name, shape in shapes.items()}
    with Hosts(arguments.executable, arguments.megabits) as hosts:
        addresses = [hosts.sidecar(hosts.add(), leads=n == 0) for n in range(2)]
        syncs = [_syncer(hosts, addresses, masters, served) for served in ("bf16", "fp8")]
        steps = range(1, 1 + _WARM_UPS + arguments.repeats)
        seconds = np.array([[sync(step) for sync in syncs] for step in steps])[_WARM_UPS:]
    weights = {name: math.prod(shape) for name, shape in shapes.items()}
    linear = sum(n for name, n in weights.items() if name != "embed" and len(shapes[name]) == 2)
    total = sum(weights.values())
    wide, narrow = np.median(seconds, axis=0)
    ratio = statistics.median(seconds[:, 1] / seconds[:, 0])
    print(
        f"{total:,} weights, {linear / total:.0%} in linear layers, "
        f"at {arguments.megabits} Mbit/s: {wide:.2f} s in bf16 and {narrow:.2f} s in fp8, "
        f"which is {ratio:.3f} of it ({MOST_TIME}, {verdict(ratio <= MOST_TIME)})"
    )
    return bool(ratio <= MOST_TIME)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
