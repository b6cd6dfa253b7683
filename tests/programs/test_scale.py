"""The scale benchmarks still run, and the planner's table adds up. No time is judged here."""

import os
import re
import subprocess

import pytest

from support.sidecar import ROOT

MIB = 1 << 20


def bench(name, *words, **variables):
    command = [ROOT / "build/bench" / name, *map(str, words)]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | variables, timeout=120
    )


@pytest.mark.parametrize(("target", "verdict", "code"), [(1e9, "met", 0), (0, "MISSED", 1)])
def test_simulated_sidecars_commit_and_leave_nothing_behind(tmp_path, target, verdict, code):
    words = ["--sidecars", 5, "--rounds", 2, "--layers", 1, "--target_ms", target]
    result = bench("commit_scale", *words, TMPDIR=str(tmp_path))
    assert result.returncode == code, result.stderr
    assert result.stdout.startswith("5 simulated sidecars, 12 tensors, 2 rounds\n")
    assert len(re.findall(r"\| [\d.]+ \| [\d.]+ to [\d.]+ \|", result.stdout)) == 4
    assert result.stdout.endswith(f" {verdict}\n")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("words", "message"),
    [(["--rounds", 0], "1 or more"), (["--executable", "/nonexistent"], "cannot start")],
)
def test_a_commit_that_cannot_be_timed_is_no_miss(words, message):
    result = bench("commit_scale", *words)
    assert result.returncode == 2
    assert message in result.stderr


def table(layers):
    """The figures of each row, by its model's name and its GPUs."""
    result = bench("plan_table", "--layers", layers)
    assert result.stdout.startswith("Calculated"), result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if " B | " in line]
    return {(row[0].rpartition(",")[0], row[1]): row[4:] for row in rows}


def test_the_table_agrees_with_a_calculation_by_hand():
    # Two matrices go from one host of 8 trainer ranks to three hosts of engines with 2 ranks.
    model = 2 * 32000 * 4096 * 2 / MIB
    held = model / 8
    slots = 4 * 2 * 2  # Four pieces of 2 MiB for each direction along the chain.
    gpu = 3 * held + 2 * held + slots  # With the versions, and the ring of masters.
    assert table(0)["Llama 2", "32, split"][:-1] == [
        "1.00",
        f"{model:.1f} MiB",
        f"{model:.1f} MiB",
        str(2 * 32),
        f"{gpu:.1f} MiB",
        f"{3 * model / 2:.1f} MiB",
        f"{model * MIB * 8 / 400e9:.3f} s",
    ]


def test_a_larger_model_is_still_sent_once_and_takes_no_more_messages():
    small, large = table(0), table(4)
    assert len(large) == 7
    for (name, gpus), (models, _, _, messages, *_) in large.items():
        assert float(models) <= 1
        assert int(messages) == int(small[name, gpus][3]) == 2 * int(gpus.split(",")[0])
