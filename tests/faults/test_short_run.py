"""A few faults of the soak, with real processes."""

import os
import subprocess
import sys

import pytest

from faults import history, sandbox
from support.sidecar import ROOT


@pytest.mark.timeout(600)
def test_every_promise_holds_through_a_short_run(tmp_path):
    if obstacle := sandbox.obstacle():
        pytest.skip(f"this user cannot make namespaces and mounts: {obstacle}")
    path = os.pathsep.join(filter(None, [str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "faults", tmp_path, "--faults", "12", "--versions", "60"]
    result = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )
    assert result.returncode == 0, result.stdout + result.stderr
    events = history.read(tmp_path / "history.jsonl")
    assert any(event["at"] for event in events if event["kind"] == "fault")
