"""The demo, the examples and the benchmarks still run. No figure is judged here."""

import os
import re
import subprocess
import sys

from support.guides import blocks
from support.sidecar import ROOT


def python(*words, **variables):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def test_the_demo_without_a_hub_says_so_and_shows_the_sticking(tmp_path):
    result = python(
        ROOT / "examples/demo/demo.py", "--steps", 2, HF_HUB_OFFLINE="1", HF_HOME=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert "a small generated one" in result.stdout
    assert result.stdout.count("version 3, by read-back") == 3
    row = re.search(r"^ +2 +3 +\w{8} .* ([\d.]+)% +([\d.]+)%$", result.stdout, re.MULTILINE)
    assert 85 < float(row[1]) < 115
    assert float(row[2]) < 20
    assert "$ unstick doctor\nNo alarms.\n" in result.stdout


def test_the_readmes_python_example(sidecar):
    (example,) = blocks("README.md", "python")
    result = python("-c", example, UNSTICK_ADDRESS=sidecar.address)
    assert result.returncode == 0, result.stderr
    subscribers = [one for run in sidecar.json("status")["runs"] for one in run["subscribers"]]
    assert {one["verification"] for one in subscribers} == {"read-back"}
    result = python("-c", example)  # With no address.
    assert result.returncode == 0, result.stderr


def test_the_cpp_example(sidecar):
    environment = os.environ | {"UNSTICK_ADDRESS": sidecar.address}
    output = subprocess.check_output(ROOT / "build/examples/publish_and_load", env=environment)
    assert output == b"holding version 1, of step 7\n"


def test_the_benchmarks_of_many_tensors_and_of_a_slow_link():
    result = python(ROOT / "bench/many_tensors.py", "--tensors", 1000, "--rounds", 1)
    assert re.search(r"\(5, (met|MISSED)\)", result.stdout), result.stderr
    result = python(ROOT / "bench/slow_link.py", "--layers", 0, "--rounds", 1, "--gigabits", 4)
    whole, delta = map(float, re.findall(r"([\d.]+) MiB", result.stdout))
    assert delta < whole / 10, result.stderr


def test_the_benchmarks_reach_their_verdicts():
    for count, *words in [
        [3, "kernel_speed.py", "--weights", 100_000, "--rounds", 3],
        [2, "sidecar_memory.py", "--layers", 1, "--steps", 3],
        [2, "statistics_cost.py", "--layers", 0, "--rounds", 2],
        [3, "trainer_overhead.py", "--layers", 1, "--words", 512, "--tokens", 32, "--rounds", 2],
    ]:
        result = python(ROOT / "bench" / words[0], *words[1:])
        verdicts = re.findall(r" (met|MISSED)$", result.stdout, re.MULTILINE)
        assert len(verdicts) == count, result.stderr
