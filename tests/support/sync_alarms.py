"""The alarms on who holds which version, and small models to raise them with."""

import numpy as np
import pytest

from support.scripted_engine import SHAPES
from support.sidecar import eventually
from support.stats import alarms, names_of
from support.weights import BF16, masters

KINDS = {"replicas_disagree", "wrong_weights", "subscriber_lagging", "subscriber_silent"}
KINDS |= {"sidecar_lost", "run_taken_over", "trainer_waiting"}
W = {"w": masters(1000)}


def target():
    return {"w": np.zeros(1000, BF16)}


def model(step):
    return {name: masters(*shape, seed=step) for name, shape in SHAPES.items()}


def standing(sidecar, level="alarms"):
    found = getattr(alarms(sidecar), level)
    named = [pair for pair in zip(names_of(found), found, strict=True) if pair[0] in KINDS]
    by_subject = {(name, one.subject): one for name, one in named}
    assert len(by_subject) == len(named), "one alarm for each subject"
    assert all(one.seen and one.cause and one.fix for _, one in named)
    return by_subject


def until_just(sidecar, kind=None, *subjects, level="alarms"):
    """Waits until these are all that stand, and returns them."""
    found = {}

    def look():
        found.clear()
        found.update(standing(sidecar, level))
        return found.keys() == {(kind, subject) for subject in subjects}

    try:
        eventually(look)
    except AssertionError:
        pytest.fail(f"there stand {found}")
    return [found[kind, subject] for subject in subjects]
