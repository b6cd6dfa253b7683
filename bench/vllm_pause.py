"""For how long a real vLLM is paused, with its trainer on its own host and behind a slow link."""

import argparse
import json
import math
import statistics
import sys
from pathlib import Path

import unstick
from harness import EXECUTABLE, MIB, ROOT, positive, verdict
from hosts import Host, Hosts, skip_without_namespaces
from remote import together
from seeded_trainer import SeededTrainer, Shapes
from vllm_host import VllmHost

MOST_RATIO = 1.2
PYTHON = ROOT / "build/vllm-venv/bin/python"
STAGES = ("transfer", "load", "verify")
WARM_UPS = 3  # The first versions allocate the sidecars' buffers.


def find_model(name: str) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    if Path(name).is_dir():
        return Path(name)
    patterns = ["*.safetensors", "*.json", "*.txt"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))
    except errors.LocalEntryNotFoundError:
        return None


def shapes_in(folder: Path) -> Shapes:
    shapes: Shapes = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        shapes |= {name: tuple(tensor["shape"]) for name, tensor in header.items()}
    return shapes


def pauses(
    hosts: Hosts, trainer_host: Host, engine_host: Host, url: str, shapes: Shapes, repeats: int
) -> dict[str, list[float]]:
    """The seconds of each timed version, by stage."""
    address = hosts.sidecar(trainer_host, leads=True)
    beside_engine = address if trainer_host == engine_host else hosts.sidecar(engine_host)
    trainer = hosts.start(trainer_host, SeededTrainer, address, shapes)
    trainer.result()
    seconds: dict[str, list[float]] = {stage: [] for stage in ("paused", *STAGES)}
    with unstick.Client(address) as client:
        client.add_engine(url, name="vllm", sidecar=beside_engine, verify_every=0)
        for step in range(WARM_UPS + repeats):
            together([trainer], "publish", step)
            (engine,) = client.wait_for_engines(timeout=300)
            if (engine.serving, engine.verification) != (client.status().current, "read-back"):
                sys.exit(f"vllm_pause: the server is not verified on the current version: {engine}")
            if step >= WARM_UPS:
                stats = client.stats()
                for stage, series in seconds.items():
                    series.append(stats[f"stages/{stage}"])
        client.remove_engine("vllm")
    return seconds


def text_of(seconds: dict[str, list[float]]) -> str:
    paused = seconds["paused"]
    stages = ", ".join(f"{stage} {statistics.median(seconds[stage]):.3f}" for stage in STAGES)
    return f"{statistics.median(paused):7.3f} s ({min(paused):.3f} to {max(paused):.3f}); {stages}"


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder")
    add("--megabits", type=positive, default=200, help="of the link, each second and each way")
    add("--repeats", type=positive, default=5, help="timed versions in each place")
    add("--executable", type=Path, default=EXECUTABLE, help="the sidecars'")
    arguments = parser.parse_args()
    skip_without_namespaces("vllm_pause")
    if not (PYTHON.parents[1] / ".installed").exists():
        print("vllm_pause: skipped, since vLLM is missing. `tools/test-engines vllm` installs it.")
        return False
    if (folder := find_model(arguments.model)) is None:
        print(f"vllm_pause: skipped, since the hub cannot be reached for {arguments.model}.")
        return False

    shapes = shapes_in(folder)
    size = sum(2 * math.prod(shape) for shape in shapes.values())
    print(f"vLLM's pause for {size / MIB:.1f} MiB of bf16, median (least to most):", flush=True)
    beside: list[float] = []
    behind: list[float] = []
    with Hosts(arguments.executable, arguments.megabits) as hosts:
        near, far = hosts.add(), hosts.add()
        server = hosts.start(near, VllmHost, near.ip, hosts.folder, str(folder), python=str(PYTHON))
        server.result()
        (url,) = together([server], "url")
        # Before and after, so that a drift in the machine's speed shows, and counts less.
        for place, host, all_pauses in [
            ("on its host", near, beside),
            (f"behind {arguments.megabits} Mbit/s", far, behind),
            ("on its host again", near, beside),
        ]:
            seconds = pauses(hosts, host, near, url, shapes, arguments.repeats)
            all_pauses += seconds["paused"]
            print(f"  the trainer {place:20}{text_of(seconds)}", flush=True)
    ratio = statistics.median(behind) / statistics.median(beside)
    print(f"  the ratio is {ratio:.2f} ({MOST_RATIO:g}, {verdict(ratio <= MOST_RATIO)})")
    return ratio > MOST_RATIO


if __name__ == "__main__":
    sys.exit(main())
