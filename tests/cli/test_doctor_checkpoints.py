"""`unstick doctor` on one checkpoint or two, against NumPy."""

import itertools
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from support.sidecar import fails, run, succeeds
from support.sticking import History
from support.weights import BF16, masters

LAYERS = {
    "layers.2": ["layers.2.mlp.weight", "layers.2.norm.weight"],
    "layers.10": ["layers.10.mlp.weight"],
}
NAMES = [name for names in LAYERS.values() for name in names]
BEFORE = {name: masters(50, 40, seed=seed) for seed, name in enumerate(NAMES)}
BEFORE["layers.2.norm.weight"] += 1
BEFORE = {name: w.astype(BF16).astype(np.float32) for name, w in BEFORE.items()}
AFTER = {name: w + masters(50, 40, seed=7) / 1000 for name, w in BEFORE.items()}


@pytest.fixture
def saved(tmp_path):
    numbers = itertools.count()

    def save(tensors, dtype=None):
        path = tmp_path / f"{next(numbers)}.safetensors"
        save_file({name: np.asarray(w, dtype) for name, w in tensors.items()}, path)
        return path

    return save


def figures(*words):
    return json.loads(succeeds("doctor", *words, "--json"))


def said(*words):
    return " ".join(succeeds("doctor", *words).split())


def stays(weights, update):
    """Whether the nearest bf16 is the same after an update towards zero."""
    start = np.abs(weights.astype(BF16))
    return (start.astype(np.float64) - update).astype(BF16) == start


def assert_figures(found, expected):
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_the_known_facts_of_bf16(saved):
    def at(weight):
        path = saved({"w": [weight, -weight]}, np.float32)
        model = figures(path, "--lr", "5e-7")["model"]
        return model | model["quantiles"][0], said(path, "--lr", "5e-7")

    found, text = at(0.02)
    assert (found["stuck"], found["median_steps"]) == (1, 123)
    assert found["bf16_step"] == pytest.approx(1.22e-4, abs=5e-7)
    assert found["too_small"] == pytest.approx(122, abs=0.5)
    assert found["probability"] == pytest.approx(0.0041, abs=5e-5)
    for words in ("100.00% of", "is 1.22e-04", "122 times smaller", "after 123 steps", "0.41%"):
        assert words in text

    found, text = at(0.001)
    assert (found["stuck"], round(found["too_small"], 1), found["median_steps"]) == (1, 7.6, 8)
    assert "7.6 times smaller" in text

    found, text = at(0.0001)
    assert (found["stuck"], found["median_steps"]) == (0, 1)
    assert "registers at once" in text


@pytest.mark.parametrize("dtype", [np.float32, BF16, np.float16])
def test_the_forecast_equals_a_simulation(saved, dtype):
    weights = masters(20_000).astype(dtype)
    weights[:100] = 0
    model = figures(saved({"w": weights}), "--lr", "5e-7")["model"]
    assert model["weights"] == weights.size
    assert model["zeros"] == np.sum(weights == 0)
    assert model["stuck"] == np.mean(stays(weights, 5e-7))
    for one in model["quantiles"]:
        share = one["percent"] / 100
        assert np.mean(~stays(weights, 5e-7 * one["steps"])) >= share
        assert np.mean(~stays(weights, 5e-7 * (one["steps"] - 1))) < share


def test_a_tie_moves_only_odd_values(saved):
    weights = np.float32(1 + np.arange(1, 5) / 128)
    model = figures(saved({"w": weights}), "--lr", 2**-8)["model"]
    assert model["stuck"] == np.mean(stays(weights, 2**-8)) == 0.5


def test_an_update_can_be_too_small_for_fp32(saved):
    weights = np.float32([1.5, 0.02, 0.02, 0.02])
    path = saved({"w": weights})
    lost = np.mean(weights - np.float32(1e-8) == weights)
    assert figures(path, "--lr", "1e-8")["model"]["stuck_fp32"] == lost == 0.25
    assert "25.00% of the weights, the update is too small even" in said(path, "--lr", "1e-8")


def test_the_forecast_by_layer_and_by_tensor(saved):
    words = [saved(BEFORE), "--lr", "2e-5"]
    layers = figures(*words, "--layers")["layers"]
    assert [(layer["name"], layer["stuck"]) for layer in layers] == [
        (layer, np.mean([stays(BEFORE[name], 2e-5) for name in names]))
        for layer, names in LAYERS.items()
    ]
    (worst,) = figures(*words, "--worst", 1)["tensors"]
    assert (worst["name"], worst["stuck"]) == ("layers.2.norm.weight", 1)
    assert "layers.2.norm.weight 2,000 100.00%" in said(*words, "--tensors")


def test_what_is_left_out_is_named(saved):
    w = masters(10)
    odd = np.float32([np.nan, np.inf, 1])
    path = saved({"w": w, "copy": w, "odd": odd, "router": w, "count": np.arange(3)})
    words = [path, "--lr", "5e-7", "--keep", "router", "--tie", "w=copy"]
    found = figures(*words)
    assert (found["model"]["weights"], found["model"]["non_finite"]) == (11, 2)
    assert found["left_out"] == ["count", "router"]
    assert "NaN or infinite: 2 weights" in said(*words)
    assert "'count', 'router'" in said(*words)
    model = figures(path, path)["model"]
    assert (model["weights"], model["non_finite"]) == (31, 2)


@pytest.mark.parametrize("mode", ["nearest", "stochastic", "held", "fp16"])
def test_the_comparison_equals_numpy(saved, mode):
    flags = ["--mode", mode, "--seed", 5, "--before-step", 3, "--after-step", 8]
    found = figures(saved(BEFORE), saved(AFTER), "--layers", *([] if mode == "nearest" else flags))
    history = History([(3, BEFORE), (3, BEFORE), (8, AFTER)], mode, 1, seed=5)
    assert (found["mode"], found["masters"]) == (mode, True)
    assert_figures(found["model"], history.figures(NAMES))
    sizes = {one["exponent"]: one["share"] for one in found["model"]["update_size"]}
    assert sizes == pytest.approx(history.update_size(NAMES))
    assert [layer["name"] for layer in found["layers"]] == list(LAYERS)
    for layer in found["layers"]:
        assert_figures(layer, history.figures(LAYERS[layer["name"]]))


def test_a_tensor_that_is_read_in_pieces(saved, tmp_path):
    before = masters(2**20 + 77)
    paths = [saved({"w": before}), saved({"w": before + np.float32(1e-5)})]
    served = []
    for step, path in enumerate(paths):
        succeeds("round", path, tmp_path / "out.safetensors", "--step", step)
        data = (tmp_path / "out.safetensors").read_bytes()
        served.append(np.frombuffer(data[-2 * before.size :], np.uint16))
    model = figures(*paths, "--mode", "stochastic")["model"]
    assert model["changed"] == np.mean(served[0] != served[1])
    assert figures(paths[0], "--lr", "5e-7")["model"]["stuck"] == np.mean(stays(before, 5e-7))


def test_masters_are_compared_with_the_bf16_model_that_they_began_as(saved):
    words = [saved(BEFORE, BF16), saved(AFTER)]
    expected = History([(0, BEFORE), (0, BEFORE), (1, AFTER)], "nearest", 1).figures(NAMES)
    assert_figures(figures(*words)["model"], expected)
    text = said(*words)
    assert f"{expected['master_moved']:.2%} of the 6,000 weights moved" in text
    assert f"serve {expected['stuck']:.2%} of those unchanged" in text
    assert f"deliver {expected['update_delivered']:.3f} of the update" in text
    assert "misses part of what the trainer has learnt" in text
    assert "with seed 0, at steps 0 and 1" in said(*words, "--mode", "stochastic")
    assert [one["name"] for one in figures(*words, "--worst", 1)["tensors"]] == [NAMES[1]]


def test_16_bit_checkpoints_show_only_what_changed(saved):
    words = [saved(BEFORE, BF16), saved(AFTER, BF16)]
    changed = np.mean([BEFORE[name] != AFTER[name].astype(BF16) for name in NAMES])
    found = figures(*words, "--worst", 1)
    assert (found["masters"], found["model"]["changed"]) == (False, changed)
    assert found["tensors"][0]["name"] == "layers.2.norm.weight"
    assert f"{changed:.2%} of the 6,000 weights changed at all" in said(*words)
    assert "deliver" not in said(*words)
    for name in ("stuck", "stuck_nearest", "update_delivered", "update_delivered_nearest"):
        assert (found["model"][name], found["tensors"][0][name]) == (None, None)
    assert "--mode shows little" in run("doctor", *words, "--mode", "held").stderr


def test_the_trained_tensors_decide_whether_there_are_masters(saved):
    frozen = {"base": masters(50_000).astype(BF16)}
    assert figures(saved(BEFORE | frozen), saved(AFTER | frozen))["masters"]
    widened = {name: w.astype(BF16).astype(np.float32) for name, w in AFTER.items()}
    router = {"router": masters(8)}
    assert not figures(saved(BEFORE | router), saved(widened | router))["masters"]


def test_equal_checkpoints(saved):
    path = saved(AFTER)
    assert "None of the 6,000 weights changed" in said(path, path)
    assert figures(path, path)["model"]["update_delivered"] is None


def test_names_stay_text(saved):
    name = "={0}\"'größe"
    path = saved({name: masters(3)})
    assert figures(path, "--lr", 1, "--tensors")["tensors"][0]["name"] == name
    assert name in said(path, "--lr", 1, "--tensors")
    path = saved({"\x1b[2J\n": masters(3)})
    assert r"'\x1b[2J\x0a'" in fails("doctor", path, "--lr", 1)
    assert r"'\x1b[2J\x0a'" in fails("doctor", path, path)


def test_checkpoints_that_cannot_be_examined(saved, tmp_path):
    w = masters(4)
    good = saved({"w": w})
    (tmp_path / "cut.safetensors").write_bytes(good.read_bytes()[:-1])
    for path, cause in [
        (tmp_path / "none", "does not exist"),
        (tmp_path / "cut.safetensors", "truncated"),
        (saved({"w": np.arange(4)}), "has no float32, bfloat16, float16 or block-fp8 weights"),
        (saved({"w": w * np.nan}), "NaN or an infinity"),
    ]:
        assert cause in fails("doctor", path, "--lr", "5e-7")
        assert cause in fails("doctor", good, path)
    assert "that --keep does not match" in fails("doctor", good, "--lr", 1, "--keep", "*")
    tied = saved({"a": w, "b": -w})
    assert "their values differ" in fails("doctor", tied, "--lr", 1, "--tie", "a=b")
    assert "overflows fp16" in fails("doctor", good, saved({"w": w + 1e5}), "--mode", "fp16")


def test_checkpoints_of_different_models(saved):
    w = masters(4)
    for other, cause in [
        ({"v": w}, "'v'"),
        ({"w": w.reshape(2, 2)}, "[2, 2]"),
        ({"w": w.astype(BF16)}, "bfloat16"),
    ]:
        message = fails("doctor", saved({"w": w}), saved(other))
        assert "has other tensors than the first" in message
        assert cause in message
