"""The step, and whether the forward weights are a version: by their bits, and by nothing else."""

import copy
import random

import pytest
import torch

import unstick
from support import toy, training
from unstick.trainer.progress import Duty, Moment, Progress


@pytest.fixture
def attached(sidecar):
    model = toy.Toy()
    optimizer = training.adam(model)
    with unstick.attach(model, optimizer, address=sidecar.address) as bridge:
        yield model, optimizer, bridge


def test_no_series_of_events_claims_a_version_for_other_weights():
    chance = random.Random(1)
    for _ in range(300):
        progress, made_from = Progress(), {}
        for number in range(1, 30):
            moment = Moment(*(chance.randrange(2) for _ in range(3)))
            before, event = progress, chance.choice(["commit", "miss", "refuse", "load", "step"])
            if event in ("load", "step"):
                progress = (progress.loaded() if event == "load" else progress).rounded(moment)
            else:
                progress = progress.publishing()
            if event == "commit":
                made_from[number] = moment
                progress = progress.committed(moment, number, read_back=chance.random() < 0.8)
            elif event == "miss":
                progress = progress.missed()
            if version := progress.version_at(progress.forward):
                assert made_from[version] == progress.forward
            assert progress.in_outage == (
                event == "miss" or (before.in_outage and event != "commit")
            )
            if event != "step":
                assert progress.owes_a_version == (event != "commit")


def test_a_step_between_versions_owes_none_but_a_changed_buffer_does():
    published = Progress().committed(Moment(4, "masters", "bias"), 1, read_back=True)
    assert not published.rounded(Moment(5, "later", "later")).owes_a_version
    drifted = published.rounded(Moment(4, "masters", "other"))
    assert (drifted.duty, drifted.owes_a_version, drifted.may_recognize()) == (
        Duty.NONE,
        True,
        False,
    )


def zero(optimizer, _):
    for state in optimizer.state.values():
        for value in state.values():
            value.zero_()


CLEARINGS = {
    "cleared": lambda optimizer, _: optimizer.state.clear(),
    "zeroed": zero,
    "reloaded": lambda optimizer, first: optimizer.load_state_dict(first),
}


@pytest.mark.parametrize("clear", CLEARINGS.values(), ids=CLEARINGS)
def test_the_step_goes_on_when_the_optimizers_state_is_cleared(clear, attached, sidecar):
    model, optimizer, bridge = attached
    first = copy.deepcopy(optimizer.state_dict())
    for _ in range(3):
        training.train(model, optimizer)
        training.train(model, optimizer)
        clear(optimizer, first)
        training.assert_computes_with(model, training.served(sidecar.address))
    assert training.published_steps(sidecar.address) == list(range(7))

    saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
    resumed = toy.Toy()
    resumed.load_state_dict(saved[0])
    resumed_optimizer = training.adam(resumed)
    resumed_optimizer.load_state_dict(saved[1])
    with unstick.attach(resumed, resumed_optimizer, address=sidecar.address, run="b") as other:
        assert other.publish().digest == bridge.version.digest


@pytest.mark.parametrize("saved_at", [0, 1])
def test_the_step_goes_back_with_a_checkpoint(saved_at, attached, sidecar):
    model, optimizer, bridge = attached
    for step in range(3):
        if step == saved_at:
            saved = copy.deepcopy((model.state_dict(), optimizer.state_dict()))
        training.train(model, optimizer)
    optimizer.load_state_dict(saved[1])
    assert bridge.step == (saved_at or 3)
    model.load_state_dict(saved[0])
    training.train(model, optimizer)
    assert training.published_steps(sidecar.address) == [0, 1, 2, 3, saved_at, saved_at + 1]


def test_a_buffer_that_changes_after_the_step_reaches_the_engines(attached, sidecar):
    model, optimizer, bridge = attached
    training.train(model, optimizer)
    stale = bridge.forward_version
    model.blocks[0].shift.data[5] += 1
    assert (stale.step, bridge.forward_version) == (1, None)
    fresh = bridge.wait_for_engines(0)
    assert (fresh, fresh.step, bridge.forward_version) == (stale + 1, 1, fresh)
    training.assert_computes_with(model, training.served(sidecar.address))


def test_a_loop_that_never_publishes_such_a_buffer_is_told_once(attached):
    model, optimizer, _ = attached
    with pytest.warns(unstick.UnstickWarning, match="a buffer was changed after") as told:  # noqa: PT031
        for _ in range(3):
            training.train(model, optimizer)
            model.blocks[0].shift += 1
    assert len(told) == 1


def test_masters_that_come_back_are_the_version_again_unless_one_differs(attached, sidecar):
    model, optimizer, bridge = attached
    training.train(model, optimizer)
    version, masters = bridge.version, copy.deepcopy(model.state_dict())
    expected = training.served(sidecar.address)
    model.load_state_dict(toy.Toy(seed=1).state_dict())
    with torch.no_grad():
        model(toy.batch())
    assert bridge.forward_version is None
    model.load_state_dict(masters)
    training.assert_computes_with(model, expected)
    assert bridge.forward_version == version

    masters["embed.weight"][0, 1] += 1  # Not among the values that are sampled.
    model.load_state_dict(masters)
    with torch.no_grad():
        model(toy.batch())
    assert bridge.forward_version is None
    assert bridge.wait_for_engines(0) == version + 1
