"""The benchmarks across hosts still deliver, and reach their verdicts. No time is judged here."""

import re
import subprocess
import sys

from support.network import require_namespaces
from support.sidecar import EXECUTABLE, ROOT


def benchmark(*words):
    require_namespaces()
    command = [sys.executable, *words, "--executable", EXECUTABLE]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == ("MISSED" in result.stdout), result.stderr
    return result.stdout


def test_the_broadcast_counts_what_each_kind_of_row_takes_in():
    rows = ["1-1", "crossed", "late"]
    output = benchmark("-m", "bench.broadcast", "--mebibytes=1", "--repeats=1", "--rows", *rows)
    figures = re.findall(r"([\d.]+) \([\d.]+, (?:met|MISSED)\)", output)
    assert len(figures) == 3 * len(rows), output
    # No host can have its weights from fewer bytes, so less would be a fault in the counting.
    assert all(float(taken_in) >= 1 for taken_in in figures[2::3]), output
    gloo = re.search(r"^1 to 1 .*\) +[\d.]+ +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    assert min(map(float, gloo.groups())) >= 1


def test_the_stand_in_engines_finish_loads_in_both_layouts():
    output = benchmark("bench/async_engines.py", "--seconds=3", "--loads", "0.05", "0.1")
    assert "stand-ins" in output
    assert output.count("of its time in publish") == 2
    loads = re.findall(r"finished (\d+) loads", output)
    assert len(loads) == 4
    assert "0" not in loads


def test_the_formats_both_cross_a_held_link():
    output = benchmark("bench/fp8_link.py", "--mebibytes=2", "--repeats=1")
    assert re.search(r"in bf16 and [\d.]+ s in fp8, which is [\d.]+ of it", output)
