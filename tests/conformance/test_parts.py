"""Declaring slices, and loading them in parts."""

import numpy as np
import pytest

import unstick
from support.sidecar import eventually
from support.weights import BF16, masters, publish

MODEL = {"a": masters(10), "b": masters(20)}


def target(name):
    return {name: np.zeros(MODEL[name].shape, BF16)}


def test_a_part_claims_no_version_until_it_is_reported(client, sidecar):
    version = publish(sidecar, MODEL, 5)
    with client.Subscriber(sidecar.address, name="e") as engine:
        engine.load_into(target("a"))
        with pytest.raises(unstick.RefusedError, match="was not the last one loaded"):
            engine.report(version=version)
        for name in MODEL:
            assert engine.load_part(target(name), version=version) == version
        assert engine.held is sidecar.subscriber("e")["held"] is None
        with pytest.raises(unstick.RefusedError, match="was not the last one loaded"):
            engine.report(version=2)

        engine.report(version=version, read_back=1, received=["b"])
        row = sidecar.subscriber("e")
        assert engine.held == row["held"] == version
        assert (row["held_step"], row["verification"]) == (5, "received")

        engine.report(error="the loader raised")
        row = sidecar.subscriber("e")
        assert (engine.held, row["held"], row["error"]) == (None, None, "the loader raised")


def test_a_part_that_failed_cannot_be_reported(client, sidecar):
    publish(sidecar, MODEL)
    overlapping = np.zeros(29, BF16)
    with client.Subscriber(sidecar.address) as engine:
        engine.load_part(target("b"), version=1)
        with pytest.raises(unstick.WrongWeightsError):
            engine.load_part({"a": overlapping[:10], "b": overlapping[9:]}, version=1)
        with pytest.raises(unstick.RefusedError, match="was not the last one loaded"):
            engine.report(version=1)
        engine.load_part(target("a"), version=1)
        with pytest.raises(unstick.RefusedError, match="tensor 'b' was not loaded from it"):
            engine.report(version=1, received=MODEL)


def test_a_part_is_sent_whole_unless_the_last_one_was_kept(client, sidecar):
    publish(sidecar, MODEL)
    part, delivered = target("a"), []
    with client.Subscriber(sidecar.address, name="e", transport="stream") as engine:
        for kept in (False, False, True):
            engine.load_part(part, version=1, kept=kept)
            engine.report(version=1)
            delivered.append(sidecar.subscriber("e")["bytes_delivered"])
    assert delivered == [20, 20, 0]


@pytest.mark.parametrize("declared", [False, True])
def test_a_mix_of_versions_cannot_be_reported(client, sidecar, declared):
    with client.Subscriber(sidecar.address, name="e") as engine:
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


def test_a_declaration_that_does_not_fit_is_refused_or_shown_once_there_is_a_run(client, sidecar):
    wrong = {"c": np.zeros(3, BF16)}
    with client.Subscriber(sidecar.address, name="e") as engine:
        engine.declare(wrong)
        publish(sidecar, MODEL, 1)
        assert "has no tensor 'c'" in eventually(lambda: sidecar.subscriber("e")["error"])
        with pytest.raises(unstick.RefusedError, match="has no tensor 'c'"):
            engine.declare(wrong)
        assert engine.load_into(target("a")) == 1
