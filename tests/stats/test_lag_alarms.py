"""Who lags, is silent or waits: each real fault beside its healthy look-alikes.

A look-alike is set up before the fault, so it has lasted at least as long when the alarm stands.
"""

import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone

import pytest

import unstick
from support import wire
from support.sidecar import EXECUTABLE, eventually
from support.stats import call, stats
from support.sync_alarms import W, model, standing, target, until_just
from support.weights import publish

# A subscriber that never closes, and whose daemon thread is waiting when the process ends.
EXITS = """
import sys, threading, numpy, ml_dtypes, unstick
subscriber = unstick.Subscriber(sys.argv[1], name="exits")
target = {"w": numpy.zeros(1000, ml_dtypes.bfloat16)}
threading.Thread(target=lambda: subscriber.load_into(target, version=9), daemon=True).start()
sys.stdin.read()
"""


def rows(sidecar, name):
    with unstick.Client(sidecar.address) as client:
        return [one for one in client.status().subscribers if one.name == name]


def until(sidecar, name, condition):
    return eventually(lambda: next(filter(condition, rows(sidecar, name)), None))


@pytest.fixture
def follow(stack):
    """follow(sidecar, name) is a subscriber that has loaded the current version."""

    def follow(sidecar, name, **options):
        subscriber = stack.enter_context(unstick.Subscriber(sidecar.address, name=name, **options))
        subscriber.load_into(target())
        return subscriber

    return follow


@pytest.fixture
def wait_for(stack):
    """wait_for(subscriber, version) blocks in a thread, until the subscriber is closed."""

    def wait_for(subscriber, version):
        pool = stack.enter_context(ThreadPoolExecutor(1))
        stack.callback(subscriber.close)
        return pool.submit(subscriber.load_into, target(), version=version)

    return wait_for


def test_silent_subscribers(serve, spawn, stack, follow, wait_for):
    sidecar = serve("--alarm-silent-seconds", "2")
    publish(sidecar, W)
    exits = stack.enter_context(
        subprocess.Popen([sys.executable, "-c", EXITS, sidecar.address], stdin=subprocess.PIPE)
    )
    follow(sidecar, "idle")
    follow(sidecar, "closed").close()
    wait_for(follow(sidecar, "waits"), 9)
    interrupted = wait_for(subscriber := follow(sidecar, "interrupted"), 9)
    until(sidecar, "interrupted", lambda one: one.waiting)
    subscriber.close()
    assert "closed" in str(interrupted.exception())
    stack.enter_context(wire.subscriber(sidecar, name="no heartbeats"))
    wire.subscriber(sidecar, name="no heartbeats, gone").close()
    with wire.subscriber(sidecar, name="") as unnamed:
        unnamed.send(heartbeat={})
        until(sidecar, "", lambda one: one.heartbeats)
    until(sidecar, "exits", lambda one: one.waiting)
    exits.communicate(timeout=30)

    stopped = spawn(unstick.Subscriber, sidecar.address, name="stopped", rank=1, world_size=2)
    stopped.begin("load_into", target(), version=9)
    killed = spawn(unstick.Subscriber, sidecar.address, name="killed", rank=3, world_size=4)
    until(sidecar, "stopped", lambda one: one.waiting)
    until(sidecar, "killed", lambda one: one.heartbeats)
    stopped.process.send_signal(signal.SIGSTOP)
    killed.kill()
    until(sidecar, "killed", lambda one: not one.connected)
    first, second = until_just(sidecar, "subscriber_silent", "stopped", "killed")
    assert "'stopped' (rank 1 of 2) is connected" in first.seen
    assert "vanished" in second.seen
    assert all(rows(sidecar, name)[0].left for name in ("closed", "interrupted", "exits"))

    stopped.process.send_signal(signal.SIGCONT)
    follow(sidecar, "killed")  # It comes back with fewer ranks.
    until_just(sidecar)


@pytest.mark.parametrize("opening", ["if subscriber:", "with subscriber:"])
def test_a_subscriber_that_crashes_is_missed(serve, opening):
    sidecar = serve("--alarm-silent-seconds", "0.1")
    program = f"""
import sys, unstick
subscriber = unstick.Subscriber(sys.argv[1], name="crashes")
{opening} 1 / len(sys.stdin.read())
"""
    command = [sys.executable, "-c", program, sidecar.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        eventually(lambda: sidecar.json("status")["runs"])
        until(sidecar, "crashes", lambda one: one.heartbeats)
        assert b"ZeroDivisionError" in process.communicate(timeout=30)[1]
    until(sidecar, "crashes", lambda one: not one.connected)
    (alarm,) = until_just(sidecar, "subscriber_silent", "crashes")
    assert "vanished" in alarm.seen


def test_a_wait_of_the_cpp_client_through_another_sidecar(serve, stack, tmp_path):
    coordinator = serve("--alarm-silent-seconds", "2")
    other = serve("--join", coordinator.tcp, "--name", "other")
    publish(coordinator, W)
    words = ["pull", tmp_path / "out", "--version", "2", "--timeout", "100"]
    pull = stack.enter_context(subprocess.Popen([EXECUTABLE, *words, "--address", other.address]))
    stack.callback(pull.kill)
    waiting = until(coordinator, "", lambda one: one.waiting)
    until(coordinator, "", lambda one: one.last_seen > waiting.last_seen)
    pull.send_signal(signal.SIGSTOP)
    until_just(coordinator, "subscriber_silent", "")
    pull.send_signal(signal.SIGCONT)
    until_just(coordinator)

    publish(coordinator, W, 2)
    assert pull.wait(30) == 0
    (version,) = stats(coordinator)
    assert min(version.stages.transfer, version.stages.load, version.stages.verify) > 0


def test_an_idle_subscriber_is_listed_again_after_the_coordinator_restarts(serve, follow):
    coordinator = serve()
    publish(coordinator, W)
    follow(serve("--join", coordinator.tcp, "--name", "other"), "idle")
    coordinator.restart()
    assert until(coordinator, "idle", lambda one: one.connected).held == 1


def test_a_vanished_subscriber_is_forgotten(serve):
    sidecar = serve("--alarm-forget-seconds", "0.5")
    with wire.subscriber(sidecar) as stream:
        stream.send(heartbeat={})
        until(sidecar, "raw", lambda one: one.heartbeats)
    until(sidecar, "raw", lambda one: not one.connected)
    until_just(sidecar, level="notes")


def test_a_silent_engine(serve, stack, drive):
    sidecar = serve("--alarm-silent-seconds", "2")
    client = stack.enter_context(unstick.Client(sidecar.address))
    publish(sidecar, model(1))
    engines = {name: drive(client, name) for name in ("asleep", "removed")}
    stopped = drive(client, "stopped", ranks=2)
    client.wait_for_engines()
    engines["asleep"].asleep = engines["asleep"].paused = True
    client.remove_engine("removed")
    stopped.stop()
    until_just(sidecar, "subscriber_silent", "stopped")
    stopped.start()
    until_just(sidecar)


def test_who_lags_by_versions(sidecar, stack, follow, wait_for, drive):
    client = stack.enter_context(unstick.Client(sidecar.address))
    trainer = stack.enter_context(unstick.Publisher(sidecar.address))
    trainer.publish(W, 10)
    with unstick.Client(sidecar.address, run="driven") as driven:
        publish(sidecar, model(0), 0, run="driven")
        asleep, slow, failing = (drive(driven, name) for name in ("asleep", "slow", "failing"))
        driven.wait_for_engines()
        asleep.asleep = asleep.paused = True
        eventually(lambda: driven.engines()[0].state == "asleep")
    release = threading.Event()
    stack.callback(release.set)
    slow.on_load = release.wait
    failing.faults[0] = "fails midway"

    follow(sidecar, "trainer")
    follow(sidecar, "closed").close()
    wait_for(follow(sidecar, "waits"), 99)
    stack.enter_context(unstick.Subscriber(sidecar.address, name="starting"))
    wire.start_load(stack.enter_context(wire.subscriber(sidecar, name="loading")), 1000)
    stale = [follow(sidecar, "stale", rank=rank, world_size=2) for rank in (0, 1)]
    at_the_limit, brisk = follow(sidecar, "at the limit"), follow(sidecar, "brisk")
    for step in range(12, 22, 2):
        trainer.publish(W, step)
        publish(sidecar, model(step), step, run="driven")
        if step == 12:
            at_the_limit.load_into(target())
    brisk.load_into(target())
    follow(sidecar, "joined")

    until(sidecar, "stale", lambda one: one.rank == 1 and one.lag.seconds > 3)
    alarm, engine = until_just(sidecar, "subscriber_lagging", "stale", "failing")
    assert "(ranks 0, 1 of 2) is 5 versions (10 steps) behind version 6" in alarm.seen
    assert "out of memory" in engine.cause
    before = datetime.now(timezone.utc)
    lag = rows(sidecar, "stale")[0].lag
    after, missed = datetime.now(timezone.utc), client.versions()[1].commit_time
    assert (lag.wanted, lag.versions, lag.steps) == (6, 5, 10)
    assert (before - missed).total_seconds() - 1 < lag.seconds <= (after - missed).total_seconds()
    assert "5 versions behind (10 steps, " in sidecar.cli("status")

    failing.faults.clear()
    for rank in stale:
        rank.load_into(target())
    publish(sidecar, model(99), 99, run="driven")  # A new version is tried at once.
    until_just(sidecar)


def test_who_lags_by_seconds(serve, stack, follow):
    sidecar = serve("--alarm-lag-seconds", "0.5")
    trainer = stack.enter_context(unstick.Publisher(sidecar.address))
    trainer.publish(W, 10)
    follow(sidecar, "stale")
    current = follow(sidecar, "current")
    trainer.publish(W, 3)  # Training resumes from an earlier checkpoint.
    current.load_into(target())
    until_just(sidecar, "subscriber_lagging", "stale")
    assert rows(sidecar, "stale")[0].lag == unstick.Lag(wanted=2, versions=1, steps=0, seconds=0)

    def age_at_most(start):
        return rows(sidecar, "new")[0].lag.seconds <= time.monotonic() - start

    start = time.monotonic()
    with unstick.Subscriber(sidecar.address, name="new"):
        assert age_at_most(start)

    trainer.close()  # The job has ended, and nobody may need its last version.
    until_just(sidecar, "subscriber_lagging", "stale", level="notes")
    assert not standing(sidecar)

    sidecar.restart()
    stack.enter_context(unstick.Subscriber(sidecar.address, name="new"))
    joined = until(sidecar, "new", lambda one: one.heartbeats)
    until(sidecar, "new", lambda one: (one.last_seen - joined.last_seen).total_seconds() > 0.5)
    assert standing(sidecar) == standing(sidecar, "notes") == {}  # The weights are gone.
    start = time.monotonic()
    assert publish(sidecar, W, 3) == 2
    assert age_at_most(start)


def test_a_heartbeat_keeps_the_lease_and_a_load_is_timed(sidecar):
    publish(sidecar, W)
    with wire.subscriber(sidecar) as stream:
        wire.start_load(stream, 1000)
        publish(sidecar, W, 2)
        stream.send(heartbeat={})
        until(sidecar, "raw", lambda one: one.heartbeats)
        assert sidecar.json("versions")[0]["weights_held"]
        assert wire.acknowledge(stream, None, "VERIFICATION_UNVERIFIED").HasField("acknowledged")
        status = sidecar.subscriber("raw")
        assert (status["stages"]["transfer"], status["stages"]["verify"]) == (0, None)
        assert (status["lag"]["wanted"], status["lag"]["versions"]) == (2, 1)
        (version,) = stats(sidecar, first=1, last=1)
        assert version.stages.load == status["stages"]["load"] > 0

        wire.start_load(stream, 1000)
        bad = {"verification": "VERIFICATION_UNVERIFIED", "verify_seconds": float("nan")}
        assert "verify_seconds must be" in stream.ask(acknowledge=bad).failure.message


def test_a_long_wait_ends_at_its_deadline_and_says_how_long_it_was(sidecar, follow):
    publish(sidecar, W)
    with pytest.raises(unstick.DeadlineError, match=r"waited 0\.7 s for the publishers"):
        follow(sidecar, "e").load_into(target(), version=2, timeout=0.7)
    (status,) = rows(sidecar, "e")
    assert (status.waiting, status.error, status.held) == (False, None, 1)
    assert status.stages.verify > 0


def test_a_wait_is_a_note_while_it_lasts(sidecar):
    def report(**fields):
        call(sidecar, "ReportWait", version=1, waited_for="engine e", **fields)
        return [note.seen for note in standing(sidecar, "notes").values()]

    with unstick.Publisher(sidecar.address) as trainer:
        trainer.publish(W, 1)
        waiting = ["At version 1, the trainer has waited 7 s for engine e."]
        assert report(seconds=7, ongoing=True) == waiting
        assert report(seconds=0) == []
        assert not stats(sidecar)[0].stages.HasField("waited")
        assert report(seconds=7, ongoing=True) == waiting
        trainer.publish(W, 2)
        assert not standing(sidecar, "notes")


def test_doctor_names_the_ranks_that_a_step_waits_for(sidecar):
    with (
        ThreadPoolExecutor(1) as pool,
        unstick.Publisher(sidecar.address, rank=0, world_size=2) as first,
        unstick.Publisher(sidecar.address, rank=1, world_size=2) as second,
    ):
        for step in (1, 2):
            begun = pool.submit(first.publish, W, step)
            sidecar.wait_for_step([1])
            text = sidecar.cli("doctor")
            assert second.publish(W, step) == begun.result()
    assert re.search(r"trainer +last commit \d+ s ago; step 2 waits for rank 1\n", text)
