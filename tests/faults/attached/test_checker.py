"""That job's checker, on a sound history and on one that breaks each rule."""

import pytest

from faults import expected
from faults.attached import checker
from faults.checker import Facts
from faults.limits import Demands


def held(kind, who, step, **fields):
    digest, bits = expected.outcome(0, step)
    record = {"step": step, "version": step, "digest": digest, "bits": bits["probe"]}
    return {"t": step, "kind": kind, "who": who, "op": "load", "pid": 1} | record | fields


SOUND = [
    *(held("forward", "trainer-0", step) for step in range(1, 7)),
    *(held("return", "subscriber-1", step) for step in range(1, 7)),
    held("forward", "trainer-0", 7, version=None, digest=None),
    *({"t": 8, "kind": "fault", "action": action, "who": who} for action, who in checker.KINDS),
]
OLDER = held("forward", "", 2)
BREAKS = {
    "trainer-1 had other bits": held("forward", "trainer-1", 3, version=None, bits=OLDER["bits"]),
    "subscriber-1 had other bits": held("return", "subscriber-1", 3, bits=OLDER["bits"]),
    "took another version": held("forward", "trainer-1", 3, version=2, digest=OLDER["digest"]),
    "version 6 has had 2 digests": held("forward", "trainer-1", 8, version=6),
    "waited in vain": {"t": 9, "kind": "stuck", "message": "a commit"},
    "ended with 1": {"t": 9, "kind": "exit", "who": "host", "pid": 2, "code": 1, "expected": False},
}


def violations(history):
    return " ".join(
        one for found in checker.check(Facts(history), Demands(6, 6)).values() for one in found
    )


def test_a_sound_history_passes_unless_it_lacks_a_kind_of_fault():
    assert violations(SOUND) == ""
    assert "0 faults of `stop trainer`" in violations(SOUND[:-1])


@pytest.mark.parametrize("violation", BREAKS)
def test_it_finds(violation):
    assert violation in violations([*SOUND, BREAKS[violation]])
