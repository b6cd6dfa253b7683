"""A verified load of many experts through the plug-in, beside vLLM's own load of the same folder.

It runs in vLLM's environment, with vLLM's model class in this process.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

from harness import MIB, positive, support, verdict

TARGET = 2.0


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def measure(folder: Path, hidden: int, inner: int, ranks: int, rounds: int) -> float:
    sizes = {
        "num_hidden_layers": 4,
        "num_experts": 128,
        "hidden_size": hidden,
        "moe_intermediate_size": inner,
    }
    trained, classes = support("trained"), support("vllm_classes")
    with (
        support("sidecar").Sidecar(folder) as sidecar,
        trained.Trained("qwen3-moe", sidecar, folder, **sizes) as run,
    ):
        run.bridge.publish()
        rank = classes.Rank(run.start, 0, ranks)
        worker, weights = run.worker(rank.engine), run.pull() / "model.safetensors"

        def own() -> None:
            rank.engine.begin()
            rank.model.load_weights(load_file(weights).items())
            rank.engine.finish()

        def verified() -> None:
            if error := run.order(worker, "load", match="same")["error"]:
                raise SystemExit(error)

        with rank.posing(), torch.no_grad():
            times = [(seconds(own), seconds(verified)) for _ in range(1 + rounds)][1:]
        theirs, ours = map(statistics.median, zip(*times, strict=True))
        size = trained.bytes_held(rank.engine) / MIB
        times_text = f"{theirs:8.2f} {ours:9.2f} {ours / theirs:6.2f}"
        print(f"{hidden:6} x {inner:<4} {ranks:5} {size:9.0f} {times_text}", flush=True)
        return float(ours / theirs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5)
    rounds = parser.parse_args().rounds
    print("Four layers of 128 experts\n       EXPERT RANKS  HELD MiB   vLLM s  Unstick s RATIO")
    ratios = []
    for hidden, inner, ranks in ((128, 64, 1), (128, 64, 2), (1024, 384, 1), (1024, 384, 2)):
        with tempfile.TemporaryDirectory(prefix="unstick-", dir="/tmp") as folder:
            ratios.append(measure(Path(folder), hidden, inner, ranks, rounds))
    met = max(ratios) <= TARGET
    print(f"At most {TARGET:g} times vLLM's own load: {verdict(met)}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
