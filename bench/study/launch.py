"""Starts the runs that a results folder lacks, a few at a time."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from . import store
from .plan import Experiment

_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    # Else glibc gives the gradients' memory back after each step, and faults it in again.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
}


def run_missing(
    folder: Path, experiments: Mapping[str, Experiment], seeds: Sequence[int], jobs: int
) -> None:
    """Each experiment has a folder within `folder`."""
    finished = set()
    for name, experiment in experiments.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        finished |= {
            (name, run.arm, run.seed) for run in store.read(folder / name, experiment.plan)
        }
    wanted = dict.fromkeys(
        (name, arm, seed) for name, one in experiments.items() for seed in seeds for arm in one.arms
    )
    missing = [one for one in wanted if one not in finished]
    print(f"{len(wanted) - len(missing)} of {len(wanted)} runs are in {folder}.", flush=True)

    def train(name: str, arm: str, seed: int) -> None:
        plan = json.dumps(asdict(experiments[name].plan))
        words = [str((folder / name).resolve()), plan, arm, str(seed)]
        command = [sys.executable, "-m", "bench.study.train", *words]
        root = Path(__file__).parents[2]
        if subprocess.run(command, cwd=root, env=os.environ | _ENVIRONMENT).returncode:
            raise store.StudyError(f"{name}: {arm} with seed {seed} failed. Finished runs are kept")

    pool = ThreadPoolExecutor(jobs)
    try:
        for training in [pool.submit(train, *one) for one in missing]:
            training.result()
    finally:
        pool.shutdown(cancel_futures=True)
