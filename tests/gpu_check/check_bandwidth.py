"""Runs the benchmark, and puts its figures and its verdict in the table."""

import json
import subprocess
import sys
from pathlib import Path

BENCHMARK = Path(__file__).parents[1] / "bench/gpu_speed.py"


def test_the_kernels_beside_a_copy_and_a_cast(device, record_property):
    words = [sys.executable, BENCHMARK, "--device", str(device), "--json"]
    result = subprocess.run(words, stdout=subprocess.PIPE)
    for name, row in json.loads(result.stdout).items():
        record_property(
            name,
            f"{name}: {row['gb_per_s']:.0f} GB/s, {row['of_copy']:.2f} of the copy, "
            f"{row['ms_for_7b']:.1f} ms for 7 B weights",
        )
    assert result.returncode == 0, "the benchmark missed its target"
