"""Engines whose weights have another format than the run's."""

import pytest

from support import weights
from support.sidecar import eventually

UP = "layers.0.up_proj.weight"


def quantized(engine, method, release="0.36.0"):
    config = {"vllm_config": {"model_config": {"quantization": method}}}
    engine.routes |= {"/server_info": lambda _: config, "/version": lambda _: {"version": release}}
    return engine


@pytest.mark.parametrize("method", ["fp8_per_block", None])
def test_an_engine_that_quantizes_for_itself_is_told_apart(sidecar, client, toy, publish, method):
    publish(1)
    client.add_engine(quantized(toy(), method).url)
    (status,) = client.wait_for_engines()
    assert status.quantizes == sidecar.json("engines", "list")[0]["quantizes"] == method
    assert ("quantizes for itself (fp8_per_block)" in sidecar.cli("engines", "list")) == bool(
        method
    )
    assert ("NOTE engine_quantizes" in sidecar.cli("doctor")) == bool(method)


@pytest.mark.parametrize(
    ("served", "method", "release", "options", "problem"),
    [
        ("fp8", None, "0.36.0", {}, "it expects bf16 weights, but the run's format is fp8"),
        ("fp8", "fp8_per_block", "0.36.0", {}, "the run's weights are fp8 already"),
        ("fp8", "fp8", "0.36.0", {"skip": ["scale"]}, f"the rules skip the scale of '{UP}'"),
        ("fp8", "fp8", "0.35.0", {"route": "folder"}, "nothing shows that it has a place"),
        ("bf16", "fp8", "0.36.0", {}, "would cast the run's 16-bit weights with no scale"),
    ],
)
def test_one_that_would_cast_with_no_scale_is_not_touched(
    sidecar, client, toy, tmp_path, served, method, release, options, problem
):
    weights.publish(sidecar, {UP: weights.masters(4, 128)}, format=served)
    engine = quantized(toy(), method, release)
    client.add_engine(engine.url, **options, folder=tmp_path if "route" in options else None)
    assert problem in eventually(lambda: client.engines()[0].error)
    assert not engine.calls
