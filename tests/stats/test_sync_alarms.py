"""Refused steps, wrong or lost weights, and a second job: each beside its healthy look-alikes."""

import re
import signal

import numpy as np
import pytest

import unstick
from support.sidecar import eventually, run
from support.sync_alarms import W, model, standing, target, until_just
from support.weights import BF16, masters, publish, publish_together


def test_replicas_that_disagree(sidecar):
    assert publish_together(sidecar, [W, W], 1) == [1, 1]
    refused = publish_together(sidecar, [W, {"w": np.full(1000, np.nan, np.float32)}], 2)
    assert all(isinstance(error, unstick.RefusedError) for error in refused)
    assert not standing(sidecar)

    publish_together(sidecar, [W, {"w": masters(1000, seed=1)}], 2)
    (alarm,) = until_just(sidecar, "replicas_disagree", "")
    assert "'w'" in alarm.seen
    assert "rank 0 and rank 1" in sidecar.run_status()["disagreement"]
    assert publish_together(sidecar, [W, W], 2) == [2, 2]
    assert not standing(sidecar)


def test_steps_that_are_refused_again_and_again(sidecar):
    with unstick.Publisher(sidecar.address) as trainer, unstick.Client(sidecar.address) as client:

        def found():
            lists = client.alarms(), client.notes()
            return [[a.seen for a in some if a.name == "steps_refused"] for some in lists]

        trainer.publish(W, 1)
        assert found() == [[], []]
        for step in (2, 3, 4):
            assert found()[0] == []
            with pytest.raises(unstick.RefusedError):
                trainer.publish({"w": np.full(1000, np.nan, np.float32)}, step)
            assert any(found())
        [seen], notes = found()
        assert re.match("The trainer's last 3 steps were not .* step 4 .* 'w' has a NaN", seen)
        assert not notes
        trainer.publish(W, 5)
        assert found() == [[], []]


def test_weights_that_a_restart_has_lost(sidecar):
    publish(sidecar, W, 1)
    assert re.search("served +in memory", sidecar.cli("doctor"))
    sidecar.restart()
    assert re.search("served +gone", sidecar.cli("doctor"))
    with (
        unstick.Subscriber(sidecar.address, name="e") as engine,
        unstick.Client(sidecar.address) as client,
    ):
        assert [note.name for note in eventually(client.notes)] == ["weights_missing"]
        with pytest.raises(unstick.NotFoundError, match="are gone"):
            engine.load_into(target(), timeout=0.5)
        assert [alarm.name for alarm in eventually(client.alarms)] == ["weights_missing"]
        publish(sidecar, {"w": masters(1000, seed=1)}, 2)
        assert "weights_missing" not in [one.name for one in client.alarms() + client.notes()]


def test_a_subscriber_with_wrong_weights(sidecar):
    publish(sidecar, {"a": masters(1000, seed=1), "b": masters(1000, seed=2)})
    apart = {name: np.zeros(1000, BF16) for name in "ab"}
    memory = np.zeros(1999, BF16)
    overlapping = {"a": memory[:1000], "b": memory[999:]}
    with unstick.Subscriber(sidecar.address, name="e") as subscriber:
        subscriber.load_into(apart)
        apart["a"][3] = 7  # The next load mends it.
        subscriber.load_into(apart)
        with pytest.raises(unstick.RefusedError):
            subscriber.load_into({"a": np.zeros(5, BF16)})
        assert not standing(sidecar)

        with pytest.raises(unstick.WrongWeightsError):
            subscriber.load_into(overlapping)
        (alarm,) = until_just(sidecar, "wrong_weights", "e")
        assert "the digest of 'a' differs from version 1" in alarm.seen
        subscriber.load_into(apart)
        assert not standing(sidecar)
        with pytest.raises(unstick.WrongWeightsError):
            subscriber.load_into(overlapping)
    until_just(sidecar, "wrong_weights", "e", level="notes")
    assert not standing(sidecar)


def test_an_engine_with_wrong_weights(sidecar, stack, drive):
    client = stack.enter_context(unstick.Client(sidecar.address))
    publish(sidecar, model(1))
    short_of_memory = drive(client, "oom")
    flipped = drive(client, "flipped", ranks=2, verify_every=0.1)
    client.wait_for_engines()
    short_of_memory.faults[0] = "fails midway"
    publish(sidecar, model(2), 2)
    eventually(
        lambda: [(e.serving, bool(e.error)) for e in client.engines()] == [(2, 0), (None, 1)]
    )

    flipped.faults[1] = "fails midway"  # So that it is not mended at once.
    flipped.ranks[1].weights["b"].view(np.uint16)[3] ^= 1
    (alarm,) = until_just(sidecar, "wrong_weights", "flipped")
    assert "rank 1: 'b' has changed" in alarm.seen
    flipped.faults.clear()
    until_just(sidecar)


def test_an_engine_that_was_reloaded_earns_a_note(sidecar, stack, drive):
    client = stack.enter_context(unstick.Client(sidecar.address))
    publish(sidecar, model(1))
    engine = drive(client, "e", verify_every=0.01)
    (status,) = client.wait_for_engines()
    assert status.lag == unstick.Lag(wanted=1, versions=0, steps=0, seconds=0)
    assert not standing(sidecar, "notes")
    engine.ranks[0].weights["b"].view(np.uint16)[3] ^= 1
    eventually(lambda: client.wait_for_engines()[0].loads == 2)
    (note,) = until_just(sidecar, "wrong_weights", "e", level="notes")
    assert "'b' has changed" in note.seen
    assert not standing(sidecar)


def test_a_lost_sidecar(serve):
    head = serve("--peer-timeout", "3")  # The healthy ones must meet it too.
    killed, stopped, done = (serve("--join", head.address, "--name", n) for n in ("k", "s", "done"))
    publish(killed, W)
    assert done.stop() == 0
    until_just(head, "sidecar_lost", "done", level="notes")
    assert not standing(head)
    killed.stop(signal.SIGKILL)
    stopped.process.send_signal(signal.SIGSTOP)
    first, second = until_just(head, "sidecar_lost", "k", "s")
    assert first.seen.endswith("it disconnected.")
    assert second.seen.endswith("no heartbeat for 3 s.")
    result = run("doctor", "--address", head.address, "--run", "default")
    assert (result.returncode, result.stdout.splitlines()[0]) == (3, "ALARM sidecar_lost, for 'k'")

    stopped.process.send_signal(signal.SIGCONT)
    killed.start()
    until_just(head)


def test_a_lost_sidecar_is_forgotten(serve):
    head = serve("--alarm-forget-seconds", "0.5")
    serve("--join", head.address, "--name", "k").stop(signal.SIGKILL)
    eventually(lambda: head.member("k")["lost"])
    until_just(head)


def test_a_second_live_job(sidecar):
    publish(sidecar, W, 1)  # A job that has ended is taken nothing from.
    with unstick.Publisher(sidecar.address) as first:
        first.publish(W, 2)
        assert standing(sidecar) == standing(sidecar, "notes") == {}
        with pytest.warns(unstick.UnstickWarning, match="still publishing to run 'default'"):
            publish(sidecar, W, 3)
        (alarm,) = until_just(sidecar, "run_taken_over", "")
        assert "with version 3, from one that is still connected" in alarm.seen
        with pytest.raises(unstick.ShutOutError):
            first.publish(W, 3)
    until_just(sidecar, "run_taken_over", "", level="notes")
    assert not standing(sidecar)


def test_wrong_weights_are_known_by_a_field_and_not_by_words(sidecar, stack, drive):
    client = stack.enter_context(unstick.Client(sidecar.address))
    drive(client, "words").faults[0] = {"error": "OSError: wrong weights: no such folder"}
    drive(client, "field").faults[0] = {"error": "'a' was damaged", "wrong_weights": True}
    drive(client, "old client").faults[0] = {"error": "wrong weights: 'a' was damaged"}
    publish(sidecar, model(1))
    eventually(lambda: all(one.last_fault for one in client.engines()))
    until_just(sidecar, "wrong_weights", "field", "old client")
