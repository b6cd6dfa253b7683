"""Makes and deletes many runs on one server, whose memory, descriptors and disk must stay flat."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

import unstick
from harness import MIB, positive, sidecar, verdict

SHAPES = {f"layer.{n}.weight": (64, 256) for n in range(32)}  # 1 MiB as served.
ROWS = 5
# From the first row to the last. A run that stayed would take 2 MiB of each, and 3 descriptors.
MOST_GROWTH = {"memory": 8 * MIB, "descriptors": 2, "threads": 4, "disk": 2 * MIB}


class Footprint(NamedTuple):
    memory: int
    descriptors: int
    threads: int
    disk: int


def footprint(pid: int, folders: list[Path]) -> Footprint:
    resident = Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]
    files = [path for folder in folders for path in folder.rglob("*")]
    return Footprint(
        memory=1024 * int(resident),
        descriptors=len(os.listdir(f"/proc/{pid}/fd")),
        threads=len(os.listdir(f"/proc/{pid}/task")),
        disk=sum(512 * path.stat().st_blocks for path in files),
    )


def live_and_end(address: str, run: str) -> None:
    random = np.random.default_rng(0)
    masters = {name: random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
    served = {name: np.zeros(shape, ml_dtypes.bfloat16) for name, shape in SHAPES.items()}
    with unstick.Client(address, run=run) as client:
        with (
            unstick.Publisher(address, run=run) as trainer,
            unstick.Subscriber(address, run=run, name="engine") as engine,
        ):
            first = client.pin(trainer.publish(masters, 1))
            trainer.publish(masters, 2)
            engine.load_into(served)
            client.rollback(first)
            if engine.load_into(served).digest != first.digest:
                sys.exit(f"run {run} did not go back to its first version")
        client.delete_run(run)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=positive, default=1000)
    runs = parser.parse_args().runs
    rows: list[Footprint] = []
    print("Each run commits two steps, is pinned, loaded and rolled back, and is then deleted.\n")
    print("   runs   memory (MiB)   descriptors   threads   disk (MiB)")
    with (
        tempfile.TemporaryDirectory() as weights,
        sidecar("--device", "cpu", "--weights-dir", weights) as (address, pid),
    ):
        folders = [Path(weights), Path(address.removeprefix("unix:")).parent]
        for done in range(1, runs + 1):
            live_and_end(address, f"run-{done}")
            if done * ROWS % runs >= ROWS:
                continue
            time.sleep(1)  # Memory and files follow a deletion within moments.
            memory, descriptors, threads, disk = row = footprint(pid, folders)
            rows.append(row)
            print(f"{done:7} {memory / MIB:14.1f} {descriptors:13} {threads:9} {disk / MIB:12.2f}")
    print()
    all_met = True
    for name, most in MOST_GROWTH.items():
        growth = getattr(rows[-1], name) - getattr(rows[0], name)
        all_met &= growth <= most
        print(f"{name} grew by {growth:,}, and may by {most:,}: {verdict(growth <= most)}")
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
