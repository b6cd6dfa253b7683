"""The kernels under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

WORKLOAD = [sys.executable, Path(__file__).with_name("kernel_workload.py")]
TOOLS = ["memcheck", "racecheck", "synccheck"]


def test_memory_races_and_barriers(gpu):
    program = shutil.which("compute-sanitizer", path=os.environ["PATH"] + ":/usr/local/cuda/bin")
    if program is None:
        pytest.skip("compute-sanitizer is not installed")
    # Without the cache, each tensor ends where its allocation does.
    variables = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}

    def under(tool):
        words = [program, "--tool", tool, "--error-exitcode", "9", "--kernel-name", "kns=unstick_"]
        words += [*WORKLOAD, str(gpu)]
        return subprocess.run(words, env=variables, capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:  # Most of the time goes into starting PyTorch.
        results = dict(zip(TOOLS, pool.map(under, TOOLS), strict=True))
    for tool, result in results.items():
        if "Device not supported" in result.stdout:
            pytest.skip("compute-sanitizer does not support this device")
        assert result.returncode == 0, f"{tool}: {result.stdout[-3000:]}{result.stderr[-3000:]}"
