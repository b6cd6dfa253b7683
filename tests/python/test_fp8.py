"""The fp8 format, against the contract in NumPy and PyTorch's cast."""

import ml_dtypes
import numpy as np
import pytest
import torch

import unstick
from support import contract
from support.weights import BF16, chunk, fetch, masters, publish, publish_together, same
from unstick import _fp8

E4M3 = ml_dtypes.float8_e4m3fn
UP, EXPERTS = "layers.0.mlp.up_proj.weight", "layers.0.mlp.experts.down_proj"
FP8 = {"format": "fp8", "quantize": [UP, EXPERTS]}
WIDE = {
    "embed_tokens.weight": (9, 128),
    "lm_head.weight": (9, 128),
    "layers.0.mlp.gate.weight": (3, 128),
    "layers.0.mlp.up_proj.bias": (130,),
    "layers.0.mlp.experts.down_proj_bias": (3, 5),
    "norm.weight": (128,),
}


def model(seed=0):
    shapes = WIDE | {UP: (130, 256), EXPERTS: (3, 5, 7)}
    weights = {name: masters(*shape, seed=seed) for name, shape in shapes.items()}
    weights[UP][-1, -1] = 0.5  # Only the last shard can tell the exponent.
    return weights


def expected(weights, step, first=None, seed=0):
    served = {name: contract.stochastic(weights[name], name, seed=seed, tick=step) for name in WIDE}
    for name, blocks in {UP: (2, 2), EXPERTS: (3, 1, 1)}.items():
        exponent = contract.exponent((first or weights)[name])
        served[name] = contract.fp8(weights[name], name, exponent, seed=seed, tick=step)
        served[f"{name}_scale_inv"] = np.full(blocks, 2.0**exponent, np.float32)
    return served


def assert_serves(sidecar, wanted, **options):
    served = fetch(sidecar, **options)
    assert served.keys() == wanted.keys()
    assert not [name for name in wanted if not same(served[name], wanted[name])]


def test_nearest_is_pytorchs_cast_for_every_tie_and_its_neighbours():
    tops = torch.arange(0x3A00, 0x43E1, dtype=torch.int32) << 16
    values = torch.cat([tops - 1, tops[:-1] + 1, tops]).view(torch.float32)
    values = torch.cat([values, -values, torch.zeros(1)])
    out, cast = torch.empty(values.shape, dtype=torch.float8_e4m3fn), values.to(torch.float8_e4m3fn)
    options = {"name": "w", "step": 0, "mode": "nearest", "format": "fp8"}
    for exponent in (-100, -11, 0, 119):
        scaled, wide = values * 2.0**exponent, torch.empty(values.shape, dtype=torch.bfloat16)
        for one in (out, wide):
            assert unstick.round_into(one, scaled, **options, exponent=exponent) == exponent
        assert torch.equal(out.view(torch.uint8), cast.view(torch.uint8))
        assert torch.equal(wide.float(), cast.float() * 2.0**exponent)


def test_round_into_takes_the_exponent_of_a_whole_tensor_only():
    weights = masters(6, 50)
    out, options = np.zeros(weights.shape, E4M3), {"name": "w", "step": 4, "format": "fp8"}
    exponent = unstick.round_into(out, weights, **options)
    assert exponent == contract.exponent(weights)
    assert same(out, contract.fp8(weights, "w", exponent, tick=4))
    for problem, arguments, more in [
        ("a shard needs the exponent=", (out[:3], chunk(weights, 0, 2)), {}),
        ("mode fp16 has no meaning in format fp8", (out, weights), {"mode": "fp16"}),
        ("from -100 to 119, not 120", (out, weights), {"exponent": 120}),
        ("out float8_e4m3fn in format fp8", (out.astype(np.float16), weights), {}),
        ("applies only to format fp8", (out, weights), {"format": "bf16", "exponent": 0}),
    ]:
        with pytest.raises(unstick.RefusedError, match=problem):
            unstick.round_into(*arguments, **options | more)


@pytest.mark.parametrize("count", [1, 3, 256, 1003])
def test_a_gpus_way_to_widen_gives_the_hosts_values(count):
    codes = torch.arange(count).to(torch.uint8).view(torch.float8_e4m3fn)
    ours, theirs = (torch.empty(count, dtype=torch.bfloat16) for _ in range(2))
    for values in (ours, theirs):
        _fp8.bytes_within(values).copy_(codes)
    _fp8.widen([(ours, -7)])
    _fp8.widen_by_pytorch(theirs, -7, chunk=100)
    for values in (ours, theirs):
        torch.testing.assert_close(
            values.float(), codes.float() / 128, rtol=0, atol=0, equal_nan=True
        )


def test_any_sharding_gives_the_contracts_bytes_and_scales(sidecar, transport):
    weights, digests = model(), set()
    for size, axis in [(1, 0), (3, 0), (2, -1)]:
        shards = [
            {name: chunk(w, rank, size, axis % w.ndim) for name, w in weights.items()}
            for rank in range(size)
        ]
        options = FP8 | {"seed": 5, "afresh": True, "transport": transport}
        version, *_ = publish_together(sidecar, shards, 7, **options)
        assert_serves(sidecar, wanted := expected(weights, 7, seed=5), transport=transport)
        assert (version.format, version.bytes) == ("fp8", sum(w.nbytes for w in wanted.values()))
        digests.add(version.digest)
    kinds = {1: ("float8_e4m3fn", np.uint8), 2: ("bfloat16", np.uint16), 4: ("float32", np.uint32)}
    described = {
        name: (kinds[w.itemsize][0], w.shape, contract.digest(w.view(kinds[w.itemsize][1]).ravel()))
        for name, w in wanted.items()
    }
    assert digests == {contract.model_digest(described)}


def test_exponents_are_kept_through_a_restart_and_saturation_raises_an_alarm(serve, tmp_path):
    sidecar, first = serve("--weights-dir", tmp_path), model()
    publish(sidecar, first, **FP8)
    sidecar.stop()
    sidecar.start()
    with unstick.Client(sidecar.address) as client:
        client.pin(1)
        assert_serves(sidecar, expected(first, 1))
        doubled = {name: 2 * w for name, w in first.items()}
        assert publish(sidecar, doubled, 2).counts.saturated == 0
        assert_serves(sidecar, expected(doubled, 2, first))
        assert "weights_saturated" not in [alarm.name for alarm in client.alarms()]

        doubled[UP][0, :3] = 4
        with pytest.warns(unstick.UnstickWarning, match="too large for their fp8 exponents"):
            assert publish(sidecar, doubled, 3, format="fp8").counts.saturated == 3
        assert_serves(sidecar, expected(doubled, 3, first))
        (alarm,) = (one for one in client.alarms() if one.name == "weights_saturated")
        assert f"3 weights clamped to the largest fp8 value, most of all in '{UP}'" in alarm.seen

        assert client.rollback(1).format == "fp8"
        assert_serves(sidecar, expected(first, 1))
        publish(sidecar, doubled, 4, **FP8, afresh=True)
        assert_serves(sidecar, expected(doubled, 4))
        assert "weights_saturated" not in [alarm.name for alarm in client.alarms()]


def test_deltas_carry_fp8_and_masters_that_were_refused_fix_no_exponent(sidecar):
    weights = model()
    tensors = {
        n: np.zeros(w.shape, BF16 if n in WIDE else w.dtype)
        for n, w in expected(weights, 0).items()
    }
    with (
        unstick.Publisher(sidecar.address, **FP8) as publisher,
        unstick.Subscriber(sidecar.address, transport="stream", deltas="always") as engine,
    ):
        weights[UP][0, :2] = np.inf, 1000
        with pytest.raises(unstick.RefusedError, match="has a NaN or an infinity at index 0"):
            publisher.publish(weights, 0)
        weights[UP][0, :2] = 0
        for step in range(3):
            publisher.publish(weights, step)
            engine.load_into(tensors)
            assert all(same(tensors[name], w) for name, w in expected(weights, step).items())


def test_patterns_choose_the_tensors(sidecar):
    def in_fp8(**options):
        publish(sidecar, model(), format="fp8", afresh=True, **options)
        with unstick.Client(sidecar.address) as client:
            return {t.name: t.exponent for t in client.manifest() if "float8" in t.served_dtype}

    assert in_fp8() == {UP: -8}
    assert in_fp8(quantize=["layers.*_proj*", "!*.up_*", "!*_bias"]) == {EXPERTS: -11}
    assert in_fp8(quantize=["layers.*_proj*", "!*_bias"], keep=[UP]).keys() == {EXPERTS}
    assert in_fp8(exponents={EXPERTS: -3}) == {UP: -8, EXPERTS: -3}
    with pytest.warns(unstick.UnstickWarning, match="pattern '!up_proj' matches no tensor"):
        in_fp8(quantize=["!up_proj"])
    with pytest.warns(unstick.UnstickWarning, match="is all zeros, so its exponent leaves it no"):
        publish(sidecar, {UP: np.zeros((2, 2), np.float32)}, format="fp8", afresh=True)
    with pytest.warns(unstick.UnstickWarning, match="pattern 'norm.*' matches no float32 matrix"):
        assert in_fp8(quantize=["lm_head.*", "norm.*"]).keys() == {"lm_head.weight"}
    with pytest.warns(
        unstick.UnstickWarning, match="have 576 weights, which is no multiple of 128"
    ):
        publish(sidecar, {UP: masters(2, 576)}, format="fp8", afresh=True)


def test_bad_input_is_refused_by_name(sidecar):
    weights, fp8 = model(), {"format": "fp8"}
    for problem, tensors, options in [
        ("mode fp16 has no meaning in format fp8", weights, fp8 | {"mode": "fp16"}),
        ("format must be one of bf16, fp8", weights, {"format": "e5m2"}),
        ("quantize applies only to format fp8", weights, {"quantize": ["*"]}),
        ("no tensor would be served in fp8", {"w": weights[UP]}, fp8),
        ("'v' has an exponent, but is no tensor", weights, fp8 | {"exponents": {"v": 0}}),
        ("since it is no matrix", weights, fp8 | {"exponents": {"norm.weight": 0}}),
        ("has the exponent 121, but fp8 takes -100 to 119", {UP: np.float32([[3.3e38]])}, fp8),
        ("the sidecars make", weights | {f"{UP}_scale_inv": masters(2, 2)}, fp8),
    ]:
        with pytest.raises(unstick.RefusedError, match=problem):
            publish(sidecar, tensors, **options)

    publish(sidecar, weights, **FP8)
    for problem, options in [
        ("format is bf16, not fp8", {"format": "bf16"}),
        (f"'{UP}' has the exponent -7, not -8", {"exponents": {UP: -7}}),
        (f"'{UP}' is served as bfloat16, not float8_e4m3fn", {"quantize": [EXPERTS]}),
    ]:
        with pytest.raises(unstick.RefusedError, match=problem):
            publish(sidecar, weights, 2, **options)
    with (
        unstick.Subscriber(sidecar.address) as engine,
        pytest.raises(unstick.RefusedError, match=r"not bfloat16 .*the run's format is fp8"),
    ):
        engine.load_into({UP: np.zeros((130, 256), BF16)})


@pytest.mark.parametrize("mode", ["nearest", "stochastic"])
def test_the_figures_and_alarms_use_the_fp8_grid(sidecar, mode):
    """The update is over half a bf16 step for most weights, and far below half an fp8 step."""
    start = (masters(256, 512) * 2**11).astype(E4M3).astype(np.float32) / 2**11
    start[np.abs(start) < 0.008] = 2**-6
    update = 2e-5 * np.sign(masters(256, 512, seed=1))
    with unstick.Publisher(sidecar.address, format="fp8", mode=mode) as publisher:
        for step in range(8):
            publisher.publish({UP: start + step * update}, step)
    with unstick.Client(sidecar.address) as client:
        figures, alarms = client.stats(), [alarm.name for alarm in client.alarms()]
    assert figures["model/stuck_nearest"] == 1
    assert figures["model/update_delivered_nearest"] == 0
    assert figures["model/update_delivered"] == pytest.approx(int(mode == "stochastic"), abs=0.06)
    assert 0.05 < figures["model/rounding_error_rms"] < 0.5
    assert alarms == (["updates_sticking"] if mode == "nearest" else [])


def test_fresh_draws_do_not_hide_frozen_masters(sidecar):
    weights = {UP: masters(64, 128).astype(BF16).astype(np.float32)}
    with unstick.Publisher(sidecar.address, format="fp8") as publisher:
        assert [publisher.publish(weights, step).counts.changed for step in range(5)][-1] > 0
    with unstick.Client(sidecar.address) as client:
        assert [alarm.name for alarm in client.alarms()] == ["masters_frozen"]
