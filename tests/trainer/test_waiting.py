"""Whom the trainer waits for, given a run's status."""

from types import SimpleNamespace

import pytest

from unstick.trainer.engines import count_engines, excuse, laggards


def engine(state, serving=None, error=None, last_fault=None, name="gen"):
    return SimpleNamespace(
        name=name, state=state, serving=serving, error=error, last_fault=last_fault
    )


def ranks(name, *held, by_number=False):
    alike = {"name": name, "world_size": len(held), "connected": True, "by_number": by_number}
    return [SimpleNamespace(rank=rank, held=version, **alike) for rank, version in enumerate(held)]


def status(*engines, subscribers=()):
    return SimpleNamespace(engines=engines, subscribers=subscribers)


def test_a_registered_engine_counts_once_with_or_without_ranks():
    rows = ranks("gen", 5, 5) + ranks("trainer", 5) + ranks("other", 5, 5)
    found = status(engine("serving", 5), engine("asleep", name="stock"), subscribers=rows)
    assert count_engines(found) == 3


@pytest.mark.parametrize("held", [None, 5])
@pytest.mark.parametrize(
    ("one", "why"),
    [
        (engine("serving", 5), None),
        (engine("serving", 6, last_fault="long ago"), None),
        (engine("asleep"), None),
        (engine("asleep", 1), None),
        (engine("serving", 4, last_fault="long ago"), "holds version 4"),
        (engine("waiting"), "is waiting"),
        (engine("updating", 5), "is updating"),
        (engine("updating", last_fault="no memory"), "is updating (its last fault: no memory)"),
        (engine("unreachable", 5, "refused"), "is unreachable (refused)"),
        (engine("failed", 5, "a flipped bit"), "has failed (a flipped bit)"),
    ],
)
def test_only_its_own_state_decides_whatever_its_ranks_hold(one, why, held):
    behind = laggards(status(one, subscribers=ranks("gen", held, held)), 5)
    assert list(map(str, behind)) == ([] if why is None else [f"engine gen, which {why}"])


def test_a_subscriber_that_asked_for_its_version_by_number_is_waited_for_only_at_need():
    rows = ranks("evaluator", 1, by_number=True) + ranks("rollout", 1)
    assert [one.who for one in laggards(status(subscribers=rows), 5)] == ["rollout rank 0"]
    assert len(laggards(status(subscribers=rows), 5, count=2)) == 2
    assert len(laggards(status(subscribers=rows[:1]), 5, count=0)) == 1


def waits(*engines):
    """For each state in turn, whether it makes the trainer wait a whole timeout."""
    excused, found = {}, []
    for one in engines:
        awaited, excused = excuse(laggards(status(one), 9), excused, too_late=True)
        found.append(bool(awaited))
    return found


def test_retries_and_changing_errors_earn_no_second_timeout():
    assert waits(
        engine("serving", 3),
        engine("unreachable", None, "refused"),
        engine("updating", 3),
        engine("failed", None, "no memory"),
        engine("serving", 3),
    ) == [True, False, False, False, False]


def test_an_engine_that_recovers_is_waited_for_again():
    assert waits(engine("failed", 3), engine("serving", 4)) == [True, True]
    assert waits(engine("failed"), engine("serving", 9), engine("failed")) == [True, False, True]


def test_nobody_is_excused_before_the_deadline():
    behind = laggards(status(engine("failed")), 9)
    assert excuse(behind, {}, too_late=False) == (behind, {})
