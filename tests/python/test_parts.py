"""Declaring slices, and loading them in parts."""

import numpy as np
import pytest
import torch

import unstick
from support.sidecar import eventually
from support.weights import BF16, masters, publish

MODEL = {"a": masters(10), "b": masters(20)}


def target(name):
    return {name: np.zeros(MODEL[name].shape, BF16)}


@pytest.mark.parametrize("declared", [False, True])
def test_a_mix_of_versions_cannot_be_reported(sidecar, declared):
    with unstick.Subscriber(sidecar.address, name="e") as engine:
        if declared:
            engine.declare(target("a") | target("b"))
        for step, name in enumerate(MODEL, 1):
            engine.load_part(target(name), version=publish(sidecar, MODEL, step))
        claim = {"read_back": 2} if declared else {"received": MODEL}
        with pytest.raises(unstick.RefusedError, match="tensor 'a' was not loaded from it"):
            engine.report(version=2, **claim)
        assert engine.held is sidecar.subscriber("e")["held"] is None
        engine.load_part(target("a"), version=2)
        engine.report(version=2, **claim)
        assert engine.held == sidecar.subscriber("e")["held"] == 2


def test_a_declaration_that_does_not_fit_is_refused_or_shown_once_there_is_a_run(sidecar):
    wrong = {"c": torch.empty(3, dtype=torch.bfloat16, device="meta")}
    with unstick.Subscriber(sidecar.address, name="e") as engine:
        engine.declare(wrong)
        publish(sidecar, MODEL, 1)
        assert "has no tensor 'c'" in eventually(lambda: sidecar.subscriber("e")["error"])
        with pytest.raises(unstick.RefusedError, match="has no tensor 'c'"):
            engine.declare(wrong)
        assert engine.load_into(target("a")) == 1
