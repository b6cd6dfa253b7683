"""A few faults of the soak, with real processes."""

import os
import subprocess
import sys

import pytest

from faults import history, sandbox
from faults.mode import MODES
from support import gpu
from support.sidecar import ROOT


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", ["cpu", "double-inside", "attached"])
def test_every_promise_holds_through_a_short_run(tmp_path, mode):
    if MODES[mode].on_double and not gpu.LIBRARY.exists():
        pytest.skip("the GPU double is built only with the CUDA toolkit and nccl.h")
    if obstacle := sandbox.obstacle():
        pytest.skip(f"this user cannot make namespaces and mounts: {obstacle}")
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "faults", tmp_path, "--mode", mode]
    command += ["--faults", "14", "--versions", "60"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    events = history.read(tmp_path / mode / "history.jsonl")
    if not MODES[mode].attached:
        faults = [event for event in events if event["kind"] == "fault"]
        assert {fault["at"] for fault in faults} > {"", "relay.passing"}
        assert {fault["action"] for fault in faults} > {"power", "remove"}
