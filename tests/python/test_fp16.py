"""The fp16 mode, against NumPy's cast."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import unstick
from support import contract
from support.sidecar import fails, succeeds
from support.weights import BF16, chunk, fetch, masters, publish, publish_together, same

EDGES = [0, 65504, 65519.996, 2**-14, 2**-24, 2**-25, 2**-25 * 1.000001, 3 * 2**-25, 1e-45]


def with_edges():
    weights = masters(7, 601)
    weights[0, : len(EDGES)], weights[6, -len(EDGES) :] = EDGES, -np.float32(EDGES)
    return weights


def test_round_into_equals_the_cast_for_any_bits():
    values = np.random.default_rng(0).integers(0, 2**32, 1 << 20, np.uint32).view(np.float32)
    values = values[~np.isnan(values)]
    # Sorted, since a tile with an overflow in it is not vectorised.
    values = np.concatenate([np.sort(values), with_edges().ravel(), np.float32([65520, -np.inf])])
    out = np.zeros(values.shape, np.float16)
    unstick.round_into(out, values, name="w", step=3, mode="fp16")
    with np.errstate(over="ignore"):
        assert same(out, values.astype(np.float16))
    with pytest.raises(unstick.RefusedError, match="out float16 in mode fp16"):
        unstick.round_into(out.view(BF16), values, name="w", step=3, mode="fp16")


def test_ranks_publish_the_cast_and_its_counts(sidecar, transport):
    before = with_edges()
    after = before * np.float32(0.9999)
    after[3] = after[3].astype(BF16)
    for step, weights in enumerate([before, after]):
        shards = [{"w": chunk(weights, rank, 2, axis=1), "gate": weights[0]} for rank in range(2)]
        options = {"mode": "fp16", "keep": ["gate"], "transport": transport}
        version, _ = publish_together(sidecar, shards, step, **options)
        served = fetch(sidecar, transport=transport)
        assert same(served["w"], weights.astype(np.float16))
        assert same(served["gate"], weights[0])

    old, new = (weights.astype(np.float16).view(np.uint16).ravel() for weights in (before, after))
    on_grid = np.sum(after.astype(BF16) == after)
    assert version.counts == unstick.Counts(after.size, np.sum(old != new), on_grid, 0)
    assert version.mode == "fp16"
    assert version.digest == contract.model_digest(
        {
            "w": ("float16", after.shape, contract.digest(new)),
            "gate": ("float32", after[0].shape, contract.digest(after[0].view(np.uint32))),
        }
    )


def test_what_fp16_cannot_hold_is_refused(sidecar):
    good = masters(4, 5)
    publish(sidecar, {"w": good}, mode="fp16")
    for first, last, cause in [
        (65520, 0, "a value that overflows fp16 (magnitude 65520 or more)"),
        (-3e38, 1e5, "a value that overflows fp16 (magnitude 65520 or more)"),
        (np.inf, np.nan, "a NaN or an infinity"),
        (np.nan, 1e5, "a NaN, an infinity or a value that overflows fp16"),
    ]:
        bad = good.copy()
        bad[1, 2], bad[3, 4] = first, last
        for error in publish_together(sidecar, [{"w": chunk(bad, r, 2)} for r in range(2)], 2):
            assert isinstance(error, unstick.RefusedError)
            assert f"tensor 'w' has {cause} at index 7, element [1, 2], on rank 0" in str(error)
    assert same(fetch(sidecar)["w"], good.astype(np.float16))


def test_the_mode_outlives_a_restart_and_changes_only_afresh(sidecar):
    weights = {"w": masters(3000)}
    half, brain = {"w": np.zeros(3000, np.float16)}, {"w": np.zeros(3000, BF16)}
    publish(sidecar, weights, mode="fp16")
    sidecar.restart()
    with pytest.raises(unstick.RefusedError, match="mode is nearest, not fp16"):
        publish(sidecar, weights, 2, mode="nearest")
    assert publish(sidecar, weights, 2).mode == "fp16"

    with unstick.Subscriber(sidecar.address) as engine:
        for right, wrong, then in [(half, brain, "nearest"), (brain, half, "fp16")] * 2:
            served, given = right["w"].dtype.name, wrong["w"].dtype.name
            with pytest.raises(unstick.RefusedError, match=rf"as {served} \[3000\], not {given}"):
                engine.load_into(wrong)
            right["w"][:] = 0
            engine.load_into(right)
            assert same(right["w"], weights["w"].astype(served))
            # Bits of two types cannot be compared.
            assert publish(sidecar, weights, 3, mode=then, afresh=True).counts.changed is None


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_push_pull_and_round_give_a_float16_folder(sidecar, tmp_path, dtype):
    source = tmp_path / "source"
    source.mkdir()
    save_file({"w": with_edges()}, source / "model.safetensors")
    (source / "config.json").write_text(json.dumps({"dtype": dtype}))
    sidecar.cli("push", source, "--mode", "fp16", "--step", 1)
    sidecar.cli("pull", tmp_path / "pulled")
    succeeds("round", source, tmp_path / "rounded", "--mode", "fp16", "--step", 1)
    for folder in (tmp_path / "pulled", tmp_path / "rounded"):
        served = load_file(folder / "model.safetensors")["w"]
        assert served.dtype == np.float16
        assert same(served, with_edges().astype(np.float16))
        assert json.loads((folder / "config.json").read_text()) == {"dtype": "float16"}


def test_round_writes_nothing_if_a_master_overflows(tmp_path):
    save_file({"w": np.float32([1, 7e4])}, tmp_path / "in.safetensors")
    words = tmp_path / "in.safetensors", tmp_path / "out.safetensors", "--step", 0
    assert "overflows fp16" in fails("round", *words, "--mode", "fp16")
    assert [path.name for path in tmp_path.iterdir()] == ["in.safetensors"]
