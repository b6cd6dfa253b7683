"""Runs in fp16 and in fp8, crossing between sidecars."""

import numpy as np
import pytest

import unstick
from support import contract
from support.cluster import MODEL, together
from support.gpu import place, read
from support.weights import same


def test_an_engine_on_a_third_sidecar_gets_the_cast(cluster):
    far = [cluster.add(name) for name in ("t0", "t1", "e")][-1]
    together(cluster.trainers("t0", "t1", mode="fp16"), "publish", 1)
    served = {name: place(np.zeros(w.shape, np.float16), far.gpu) for name, w in MODEL.items()}
    with unstick.Subscriber(far.address) as engine:
        engine.load_into(served)
    for name, weights in MODEL.items():
        assert same(read(served[name]), weights.astype(np.float16)), name


@pytest.mark.filterwarnings("ignore:.*no multiple of 128")
def test_an_engine_on_a_third_sidecar_gets_fp8_bytes_and_their_scales(cluster):
    far = [cluster.add(name) for name in ("t0", "t1", "e")][-1]
    together(cluster.trainers("t0", "t1", format="fp8", quantize=["*"]), "publish", 1)
    expected = {}
    for name, weights in MODEL.items():
        if weights.ndim > 1:
            exponent = contract.exponent(weights)
            blocks = *weights.shape[:-2], *(-(-side // 128) for side in weights.shape[-2:])
            expected[name] = contract.fp8(weights, name, exponent, tick=1)
            expected[f"{name}_scale_inv"] = np.full(blocks, 2.0**exponent, np.float32)
    served = {name: np.zeros_like(tensor) for name, tensor in expected.items()}
    with unstick.Subscriber(far.address) as engine:
        engine.load_into(served)
    assert [name for name in expected if same(served[name], expected[name])] == list(expected) != []
