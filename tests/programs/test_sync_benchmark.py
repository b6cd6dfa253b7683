"""Every CPU contender of the sync benchmark delivers its weights. No figure is judged here."""

import json
import subprocess
import sys

from support.sidecar import EXECUTABLE, ROOT


def test_it_reaches_its_verdicts(tmp_path):
    words = [sys.executable, "-m", "bench.sync", "--scale=0.02", "--receivers=2", "--rounds=2"]
    words += ["--executable", EXECUTABLE, "--json", tmp_path / "json"]
    result = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    (case,) = json.loads((tmp_path / "json").read_text())["cases"]
    assert [len(one["speedups"]) for one in case["comparisons"]] == [3, 3, 3, 3, 2, 2]
    assert case["timings"]["unstick-shared-crossing"]["stage_shares"]["verify"] > 0
    assert result.returncode == ("MISSED" in result.stdout)
