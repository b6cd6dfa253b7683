"""Runs the sync benchmark, and puts its figures in the table. No target is set for GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

BUNDLE = Path(__file__).parents[1]


@pytest.fixture
def compare(device, tmp_path, record_property):
    def run(*flags):
        scale, rounds = (10, 5) if device.type == "cuda" else (0.001, 1)
        words = [sys.executable, "-m", "bench.sync", f"--device={device}", "--receivers=1"]
        words += [f"--scale={scale}", f"--rounds={rounds}", f"--json={tmp_path / 'json'}"]
        words += ["--executable", os.environ["UNSTICK_TEST_EXECUTABLE"], *flags]
        subprocess.run(words, cwd=BUNDLE, check=True)
        (case,) = json.loads((tmp_path / "json").read_text())["cases"]
        for name, row in case["timings"].items():
            ms, floors = 1000 * row["seconds"]["median"], row["of_floor"]["median"]
            record_property(name, f"{name}: {ms:.1f} ms, {floors:.1f} times the floor")
        for name, reason in case["skipped"].items():
            record_property(name, f"{name}: skipped, as {reason}")
        if not case["timings"]:
            pytest.skip("no contender could run")

    return run


def test_to_an_engine_on_the_trainers_gpu(compare):
    compare("--contenders", "unstick", "ipc", "torchao-ipc", "checkpoint-engine")


def test_to_an_engine_on_another_gpu(gpu, compare):
    if torch.cuda.device_count() == 1:
        pytest.skip("two ranks of NCCL cannot share a GPU")
    other = f"--receiver-device=cuda:{(gpu.index + 1) % torch.cuda.device_count()}"
    compare(other, "--contenders", "unstick-crossing", "unstick-mapped", "packed", "torchao-packed")
