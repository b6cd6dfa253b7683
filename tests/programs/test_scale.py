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


def test_the_table_agrees_with_a_calculation_by_hand():
    result = bench("plan_table", "--layers", 0)
    assert result.stdout.startswith("Calculated"), result.stderr
    row = next(line for line in result.stdout.splitlines() if "| 8, split |" in line)
    # A trainer rank has a quarter of two matrices, and one rank of both engines wants all of it.
    held = 2 * 32000 * 4096 * 2 / 4 / MIB
    peak = 3 * held + 2 * held + 2 * 64  # The versions, the ring of masters, and two buckets.
    sent, received, pair, _, memory = row.strip("| ").split(" | ")[4:]
    assert [sent, received, pair, memory] == [
        f"{size:.1f} MiB" for size in (2 * held, 2 * held, held, peak)
    ]


def test_the_tables_symmetry_changes_nothing():
    tables = [bench("plan_table", "--layers", 1, flag) for flag in ("--symmetry", "--nosymmetry")]
    assert tables[0].stdout.count(" B | ") == 6, tables[0].stderr
    assert tables[0].stdout == tables[1].stdout
