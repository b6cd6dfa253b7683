"""`unstick stats`, against NumPy."""

import csv
import io
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest

import unstick
from support.sidecar import Sidecar, run
from support.sticking import History
from support.weights import BF16, masters, publish

LAYERS = {
    "embed": ["embed.weight"],
    "layers.2": ["layers.2.mlp.weight", "layers.2.norm.weight"],
    "layers.10": ["layers.10.mlp.weight"],
}
NAMES = [name for names in LAYERS.values() for name in names]
STEPS = [10, 20, 30, 40]
EVERY = 4
STAGES = ["ingest", "round", "commit", "transfer", "load", "verify", "paused", "waited"]
ROLLOUT = np.float32([[-1, -2, -0.5], [-3, -0.25, -1]])
TRAINER = ROLLOUT + np.float32([[0.01, -0.02, 0.03], [0.04, 0, -0.01]])


def at(step):
    """The masters drift from a bf16 start, and one tensor's too slowly for nearest rounding."""
    tensors = {}
    for seed, name in enumerate(NAMES):
        rate = 5e-7 if "norm" in name else 1e-5
        start = masters(2000, seed=seed).astype(BF16).astype(np.float32)
        tensors[name] = start + np.float32(rate * (step - STEPS[0])) * np.sign(
            masters(2000, seed=9)
        )
    return tensors


def history(version, mode="stochastic"):
    steps = [STEPS[0], *STEPS[version - 2 : version]]
    return History([(step, at(step)) for step in steps], mode, EVERY)


def assert_figures(found, expected):
    assert {name: float(found[name]) for name in expected} == pytest.approx(expected, abs=1e-9)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def table_after(text, heading):
    """The cells of the table whose first line holds `heading`."""
    block = re.search(rf"(?m)^  .*{heading}.*\n(  .*\n)*", text)[0]
    return [re.split(r"  +", line.strip()) for line in block.splitlines()]


@pytest.fixture(scope="module")
def trained():
    """Tests share it, so one that publishes names a run of its own."""
    with (
        tempfile.TemporaryDirectory(prefix="unstick-test-", dir="/tmp") as directory,
        Sidecar(Path(directory), "--sample-every", str(EVERY)) as sidecar,
    ):
        for name, mode in [("default", "stochastic"), ("nearest", "nearest"), ("fp16", "fp16")]:
            with unstick.Publisher(sidecar.address, run=name, mode=mode) as publisher:
                for step in STEPS:
                    publisher.publish(at(step), step)
        with unstick.Client(sidecar.address) as client:
            for sampled_with in (4, 2, None):
                client.report_mismatch(
                    TRAINER, ROLLOUT, trainer_version=4, rollout_version=sampled_with
                )
        yield sidecar


@pytest.mark.parametrize("mode", ["stochastic", "nearest", "fp16"])
def test_json_has_the_models_totals(trained, mode):
    found = trained.json("stats", "--run", "default" if mode == "stochastic" else mode)
    expected = history(4, mode)
    head = [found[key] for key in ("version", "step", "mode", "base_version", "sample_every")]
    assert head == [4, 40, mode, 1, EVERY]
    model = found["model"]
    assert_figures(model, expected.figures(NAMES))
    sizes = {one["exponent"]: one["share"] for one in model["update_size"]}
    assert sizes == pytest.approx(expected.update_size(NAMES))
    stuck = {one["exponent"]: one["stuck"] for one in model["binades"]}
    assert stuck == pytest.approx(expected.stuck_by_binade(NAMES))
    assert list(found["stages"]) == [*STAGES, "waited_for"]
    assert (found["layers"], found["tensors"]) == (None, None)


def test_what_is_not_known_is_null_empty_or_a_dash(trained):
    base = trained.json("stats", "--version", 1)
    assert (base["model"]["stuck"], base["model"]["changed"]) == (None, None)
    assert (base["model"]["on_grid"], base["stages"]["load"], base["mismatch"]) == (1, None, [])
    (row,) = rows_of(trained.cli("stats", "--version", 1, "--csv"))
    assert (row["stuck"], row["master_moved"]) == ("", "0")
    assert "This is the base version" in trained.cli("stats", "--version", 1)
    assert table_after(trained.cli("stats", "--to", 1), "STUCK")[1][-4:] == ["-"] * 4


@pytest.mark.parametrize(
    ("flags", "versions"),
    [
        ("--from 2", [2, 3, 4]),
        ("--to 2", [1, 2]),
        ("--from 3 --to 3", [3]),
        ("--from 3 --to 99", [3, 4]),
        ("--last 1", [4]),
        ("--last 99", [1, 2, 3, 4]),
        ("--last 2 --to 3", [2, 3]),
    ],
)
def test_ranges(trained, flags, versions):
    found = trained.json("stats", *flags.split())
    assert [one["version"] for one in found] == versions
    assert_figures(found[-1]["model"], history(versions[-1]).figures(NAMES))


def test_a_range_longer_than_a_page(trained):
    tensors = {f"{i}.{'x' * 500}": masters(1) for i in range(1000)}
    with unstick.Publisher(trained.address, run="wide") as publisher:
        for step in range(5):
            publisher.publish(tensors, step)
    rows = rows_of(trained.cli("stats", "--run", "wide", "--last", 5, "--tensors", "--csv"))
    assert [row["version"] for row in rows] == [str(1 + i // 1000) for i in range(5000)]


def test_layers_come_in_the_models_order(trained):
    layers = trained.json("stats", "--layers")["layers"]
    assert [layer["name"] for layer in layers] == list(LAYERS)
    for layer in layers:
        assert_figures(layer, history(4).figures(LAYERS[layer["name"]]))
    assert [row[0] for row in table_after(trained.cli("stats", "--layers"), "LAYER")[1:]] == [
        *LAYERS
    ]


def test_the_worst_tensor_comes_first(trained):
    tensors = trained.json("stats", "--run", "nearest", "--tensors")["tensors"]
    assert sorted(one["name"] for one in tensors) == sorted(NAMES)
    at_best = [min(1, t["update_delivered"] + 2 * t["update_delivered_stderr"]) for t in tensors]
    assert at_best == sorted(at_best)
    assert tensors[0]["name"] == "layers.2.norm.weight"
    for one in tensors:
        assert_figures(one, history(4, "nearest").figures([one["name"]]))
    assert trained.json("stats", "--run", "nearest", "--worst", 2)["tensors"] == tensors[:2]


def test_csv_has_a_row_for_each_version_or_part(trained):
    totals = rows_of(trained.cli("stats", "--from", 3, "--csv"))
    assert [(row["run"], row["step"]) for row in totals] == [("default", "30"), ("default", "40")]
    for row in totals:
        assert_figures(row, history(int(row["version"])).figures(NAMES))
        assert list(row)[-9:] == [*(f"{stage}_seconds" for stage in STAGES), "waited_for"]
    layers = rows_of(trained.cli("stats", "--from", 3, "--layers", "--csv"))
    assert [row["layer"] for row in layers] == 2 * list(LAYERS)
    for row in layers:
        assert_figures(row, history(int(row["version"])).figures(LAYERS[row["layer"]]))


def test_mismatch_by_lag(trained):
    d = TRAINER.astype(np.float64) - ROLLOUT
    expected = {
        "tokens": 6,
        "k1": np.mean(-d),
        "k3": np.mean(np.exp(d) - d - 1),
        "multiplicative_error": np.mean(np.exp(abs(d))),
        "chi_square": np.mean(np.exp(2 * d)) - 1,
    }
    found = trained.json("stats")["mismatch"]
    rows = rows_of(trained.cli("stats", "--from", 1, "--csv", "--mismatch"))
    assert [one["lag"] for one in found] == [0, 2, None]
    assert [row["lag"] for row in rows] == ["0", "2", ""]
    for one in found + rows:
        assert_figures(one, expected)
    text = trained.cli("stats")
    assert table_after(text, "lag")[0] == ["lag", "0", "2", "unknown"]
    assert ["k3", *3 * [f"{expected['k3']:.4g}"]] in table_after(text, "lag")
    assert len(table_after(trained.cli("stats", "--last", 4), "K3")) == 4


def test_text_for_people(trained):
    expected = history(4).figures(NAMES)
    text = trained.cli("stats")
    assert "from a sample of 2,000 of 8,000 weights" in text
    rows = {row[0]: row[1:] for row in table_after(text, "changed")}
    assert rows["changed"][0] == f"{expected['changed']:.2%}"
    assert rows["stuck"][:2] == [
        f"{expected['stuck']:.2%}",
        f"± {100 * expected['stuck_stderr']:.2f}",
    ]
    assert rows["update_delivered"][0] == f"{expected['update_delivered']:.3f}"
    assert max(map(len, text.splitlines())) <= 80


def test_columns_of_numbers_end_together(trained):
    for flags in (["--tensors"], ["--from", 1], ["--last", 2, "--layers"]):
        table = re.search(r"(?m)^  .*DELIVERED.*\n(  .*\n)+", trained.cli("stats", *flags))[0]
        assert len({len(line) for line in table.splitlines()}) == 1


def test_thinned_detail_is_said_to_be_gone(trained):
    with unstick.Publisher(trained.address, run="long") as publisher:
        for step in range(34):
            publisher.publish({"w": masters(8)}, step)
    words = ["stats", "--run", "long", "--to", 2, "--layers"]
    found = trained.json(*words)
    assert [(one["thinned"], one["layers"] is None) for one in found] == [(True,) * 2, (False,) * 2]
    assert "of version 1 are no longer kept" in trained.cli(*words)
    result = run(*words, "--csv", "--address", trained.address)
    assert [row["version"] for row in rows_of(result.stdout)] == ["2"]
    assert "of version 1 are no longer kept" in result.stderr


def test_without_a_sample_the_exact_figures_remain(serve):
    sidecar = serve("--sample-every", "0")
    for step in STEPS[:2]:
        publish(sidecar, at(step), step)
    found = sidecar.json("stats")
    assert (found["base_version"], found["model"]["stuck"]) == (None, None)
    assert found["model"]["changed"] == history(2).figures(NAMES)["changed"]
    assert "no sample of the masters for versions 1 to 2" in sidecar.cli("stats", "--from", 1)


def test_a_run_with_nothing_to_round(trained):
    with pytest.warns(unstick.UnstickWarning, match="nothing is rounded"):
        publish(trained, {"count": np.arange(3)}, run="whole")
    for flags in ([], ["--layers"]):
        assert "no sticking figures" in trained.cli("stats", "--run", "whole", *flags)


def test_names_stay_text(trained):
    formulas = ["=1+1", "+x", "-x", "@x", " =x", "'x"]
    plain = ['a","b', "a,b", "{}%s", "größe"]
    publish(trained, {name: masters(3) for name in formulas + plain}, run="=run")
    words = ["stats", "--run", "=run", "--tensors"]
    rows = rows_of(trained.cli(*words, "--csv"))
    assert {row["tensor"] for row in rows} == {*plain, *(f"'{name}" for name in formulas)}
    assert {(row["run"], row["weights"]) for row in rows} == {("'=run", "3")}
    assert {one["name"] for one in trained.json(*words)["tensors"]} == {*formulas, *plain}
    lines = re.findall(r"(?m)^  .* 3 .*%.*$", trained.cli(*words))
    assert (len(lines), len(set(map(len, lines)))) == (10, 1)


@pytest.mark.parametrize("name", ["\x1b[2J", "a\nb", "\t=1", "\x9b2J"])
def test_control_characters_never_become_names(trained, name):
    with pytest.raises(unstick.RefusedError, match="no control characters"):
        publish(trained, {name: masters(3)}, run="refused")
    assert trained.fails("stats", "--run", name).rstrip("\n").isprintable()


def test_what_does_not_exist(trained):
    assert "no version 5: it is at version 4" in trained.fails("stats", "--version", 5)
    assert "no version 5: it is at version 4" in trained.fails("stats", "--from", 5)
    assert "'other'" in trained.fails("stats", "--run", "other")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--version 0", "not a whole number from 1"),
        ("--worst -1", "not a whole number from 1"),
        ("--version 2 --last 3", "--last does not go with --version"),
        ("--from 2 --last 3", "--last does not go with --from"),
        ("--from 3 --to 2", "--from is above --to"),
        ("--layers --worst 3", "--worst does not go with --layers"),
        ("--json --csv", "--csv does not go with --json"),
        ("--mismatch", "--mismatch needs --csv"),
        ("--csv --mismatch --layers", "--layers does not go with --mismatch"),
    ],
)
def test_flags_that_make_no_sense(flags, cause):
    result = run("stats", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
