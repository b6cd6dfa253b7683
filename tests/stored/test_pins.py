"""Versions that are kept: pin, unpin, rollback, and a list that says what can be loaded."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstick
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import eventually, freeze, run
from support.stored import files, loads, model, publish_from, refusal, served, versions_in
from support.weights import BF16, masters, publish, same

MIB = 1 << 20


def empty():
    return {name: np.zeros(shape, BF16) for name, shape in SHAPES.items()}


def places(sidecar):
    """The WEIGHTS column."""
    return [line.split()[6] for line in sidecar.cli("versions").splitlines()[1:]]


def memory_used(sidecar):
    return sidecar.json("ping")["memory_used"]


def test_pinned_versions_stay_in_memory_until_they_are_unpinned(sidecar):
    with unstick.Publisher(sidecar.address) as trainer, unstick.Client(sidecar.address) as client:
        for step in range(1, 9):
            version = trainer.publish(model(step), step)
            if step in (1, 2, 4):
                assert client.pin(version).pinned
        assert places(sidecar) == ["held", "held", "gone", "held", "gone", "gone", "gone", "held"]
        assert all(loads(sidecar.address, step, version=step) for step in (1, 2, 4))
        assert "are gone" in sidecar.fails("pin", 3)
        assert "has no version 9" in sidecar.fails("pin", 9)
        assert "is not pinned" in sidecar.fails("unpin", 3)
        again = run("pin", 4, "--address", sidecar.address)
        assert (again.returncode, "a restart loses it" in again.stderr) == (0, True)

        before = memory_used(sidecar)
        assert sidecar.cli("unpin", 1).startswith("unpinned version 1 ")
        for step in (2, 4):
            assert not client.unpin(step).pinned
        assert "are gone" in refusal(sidecar.address, version=1)
        eventually(lambda: memory_used(sidecar) == before // 5 * 3)


def test_a_pin_that_the_budget_has_no_room_for_is_refused_and_costs_no_step(serve):
    sidecar = serve("--memory-budget", str(4 * MIB + MIB // 2), "--chunk-size", "65536")
    weights = {"w": masters(MIB // 2)}
    with (
        unstick.Publisher(sidecar.address, timeout=2) as trainer,
        unstick.Client(sidecar.address) as client,
    ):
        first = client.pin(trainer.publish(weights, 1))
        with pytest.raises(unstick.ExhaustedError, match=r"cannot be pinned.*--memory-budget"):
            client.pin(trainer.publish(weights, 2))
        # Stalled loads fill the other buffers, and it is they that must make way.
        with contextlib.ExitStack() as stack:
            for step in range(3, 6):
                stalled = stack.enter_context(unstick.Subscriber(sidecar.address))
                stalled.load_part({"w": np.zeros(MIB // 2, BF16)}, version=step - 1)
                trainer.publish(weights, step)
        assert client.runs()[0].pinned == (1,)
        assert client.rollback(1).digest == first.digest


def test_a_pinned_version_moves_to_disk_and_outlasts_restarts_and_a_fresh_start(keeping, folder):
    head = keeping("--weights-kept", "1")
    member = keeping("--join", head.address, "--weights-kept", "1")
    addresses = [head.address, member.address]
    publish_from(addresses, 1)
    result = run("pin", 1, "--address", member.address)
    assert (result.returncode, result.stderr) == (0, "")
    publish_from(addresses, 2)
    eventually(lambda: places(head) == ["disk", "held"])
    head.restart()
    member.restart()
    publish_from(addresses, 3, seed=9, afresh=True)
    eventually(lambda: versions_in(folder) == [1, 1, 3, 3])
    member.stop()
    head.restart()
    assert "no sidecar has read the rest" in refusal(head.address, version=1)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(loads, head.address, 1, version=1)
        eventually(lambda: any(one["waiting"] for one in head.run_status()["subscribers"]))
        member.start()
        assert loading.result()
    assert "another rounding than at version 1" in head.fails("rollback", 1)
    head.cli("unpin", 1)
    eventually(lambda: versions_in(folder) == [3, 3])


def test_a_pinned_version_that_a_slow_disk_skipped_is_written(keeping, folder, gates):
    sidecar = keeping("--weights-kept", "1", env=gates.env)
    gates.close("write")
    with unstick.Publisher(sidecar.address) as trainer, unstick.Client(sidecar.address) as client:
        trainer.publish(model(1), 1)
        gates.wait_at("write")
        assert not client.pin(trainer.publish(model(2), 2)).on_disk
        for step in (3, 4, 5):
            trainer.publish(model(step), step)
    gates.open()
    eventually(lambda: versions_in(folder) == [2, 5])
    sidecar.restart()
    assert loads(sidecar.address, 2, version=2)


def test_versions_says_what_can_be_loaded(keeping, folder):
    head = keeping("--weights-kept", "4")
    member = keeping("--join", head.address, "--weights-kept", "4")
    for step in range(1, 6):
        publish_from([head.address, member.address], step)
        eventually(lambda step=step: len(files(folder, step)) == 2)
    eventually(lambda: places(member) == ["gone", "disk", "disk", "disk", "held"])
    files(folder, 2)[0].unlink()
    with files(folder, 3)[1].open("r+b") as file:
        file.truncate(file.seek(0, 2) - 1)
    assert places(head) == ["gone", "gone", "gone", "disk", "held"]
    assert loads(head.address, 4, version=4)

    freeze(member.process.pid)
    assert "did not answer" in run("versions", "--address", head.address).stderr
    member.stop(signal.SIGKILL)
    # One sidecar cannot hold both parts.
    eventually(lambda: places(head) == ["gone"] * 5)
    member.start()
    eventually(lambda: places(head)[-1] == "held")
    with unstick.Client(head.address) as client:
        assert [one.on_disk for one in client.versions()] == [False, False, False, True, True]


def test_a_rollback_reaches_engines_and_subscribers_and_leaves_the_trainer_alone(serve):
    head, engine = serve(), ScriptedEngine()
    member = serve("--join", head.address)
    tensors = empty()
    with contextlib.ExitStack() as stack:
        stack.callback(engine.stop)
        client = stack.enter_context(unstick.Client(head.address))
        trainer = stack.enter_context(unstick.Publisher(head.address, seed=3))
        subscriber = stack.enter_context(unstick.Subscriber(member.address))
        good = client.pin(trainer.publish(model(1), 1))
        client.add_engine(engine.url)
        for step in (2, 3):
            bad = trainer.publish(model(step), step)
            subscriber.load_into(tensors)
        client.wait_for_engines()
        manifest = client.manifest()

        result = run("rollback", 1, "--address", member.address)
        assert "the bits of version 1 are current, as version 4" in result.stdout
        assert "its next step will replace it" in result.stderr
        back = subscriber.load_into(tensors, newer_than=bad)
        assert (back.number, back.step, back.digest, back.rollback_of) == (4, 1, good.digest, 1)
        assert all(same(tensors[name], bits) for name, bits in served(1, seed=3).items())
        assert client.wait_for_engines()[0].serving == 4
        assert engine.holds(served(1, seed=3))
        assert subscriber.load_into(tensors, version=1).rollback_of is None
        assert "as a rollback to version 1" in head.cli("status")
        assert client.rollback(good) == 4
        assert client.stats()["version"] == 4

        client.unpin(1)
        after = trainer.publish(model(4), 4)
        assert (after.number, after.epoch, client.manifest()) == (5, bad.epoch, manifest)
        changed = sum(int((served(4, 3)[n] != bits).sum()) for n, bits in served(1, 3).items())
        assert after.counts.changed == changed
        assert loads(member.address, 4, seed=3)
        assert "are gone" in head.fails("rollback", 2)
        with pytest.raises(unstick.NotFoundError, match="is not run 'default''s"):
            client.rollback(publish(head, model(9), 9, run="other"))


def test_a_rollback_from_disk_has_files_of_its_own_and_the_runs_present_files(
    keeping, folder, tmp_path
):
    head = keeping()
    member = keeping("--join", head.address)
    for step in (1, 2):
        (tmp_path / "config.json").write_text(f'{{"step": {step}}}')
        publish_from([head.address, member.address], step, files=tmp_path)
        eventually(lambda step=step: len(files(folder, step)) == 2)
    head.restart()
    eventually(lambda: places(head) == ["disk", "held"])
    assert head.json("rollback", 1)["version"] == 3
    eventually(lambda: versions_in(folder) == [2, 2, 3, 3])
    head.restart()
    member.restart()
    assert loads(head.address, 1, version=3)
    head.cli("pull", tmp_path / "out")
    assert '"step": 2' in (tmp_path / "out/config.json").read_text()


def test_a_rollback_from_memory_has_the_runs_present_files(sidecar, tmp_path):
    for step in (1, 2):
        (tmp_path / "config.json").write_text(f'{{"step": {step}}}')
        sidecar.cli("pin", publish(sidecar, model(step), step, files=tmp_path).number)
    sidecar.cli("rollback", 1)
    assert sidecar.json("pull", tmp_path / "out")["step"] == 1
    assert '"step": 2' in (tmp_path / "out/config.json").read_text()


def test_rollbacks_among_steps_and_loads_never_give_wrong_bits(keeping):
    head = keeping()
    member = keeping("--join", head.address)
    done = threading.Event()
    expected = [served(step) for step in range(4)]

    def train(trainer):
        count = 0
        while not done.is_set():
            count += 1
            trainer.publish(model(1 + count % 3), 1 + count % 3)

    def follow(address):
        tensors, version = empty(), 0
        with unstick.Subscriber(address) as subscriber:
            while not done.is_set():
                version = subscriber.load_into(tensors)
                assert all(same(tensors[n], bits) for n, bits in expected[version.step].items())

    with (
        unstick.Publisher(head.address) as trainer,
        unstick.Client(head.address) as client,
        ThreadPoolExecutor() as pool,
    ):
        client.pin(trainer.publish(model(0), 0))
        work = [pool.submit(follow, one.address) for one in (head, member)]
        work.append(pool.submit(train, trainer))
        try:
            numbers = {client.rollback(1).number for _ in range(60)}
            # One makes a version only if a step has come since the last.
            while len(numbers) < 10 and not any(one.done() for one in work):
                numbers.add(client.rollback(1).number)
        finally:
            done.set()
        for one in work:
            one.result()
        versions = client.versions()
    assert versions == list(range(1, len(versions) + 1))
    assert {one.number for one in versions if one.rollback_of} == numbers - {1} != set()


def test_a_subscriber_that_asks_by_number_is_not_behind(serve):
    sidecar = serve("--alarm-lag-seconds", "0")
    with (
        unstick.Client(sidecar.address) as client,
        unstick.Publisher(sidecar.address) as trainer,
        unstick.Subscriber(sidecar.address, name="evaluator") as evaluator,
    ):
        evaluator.load_into(empty(), version=trainer.publish(model(1), 1))
        trainer.publish(model(2), 2)
        (status,) = client.status().subscribers
        assert (status.held, status.by_number, status.lag) == (1, True, None)
        assert "holds the version that it asked for" in sidecar.cli("status")
        assert "subscriber_lagging" not in [alarm.name for alarm in client.alarms()]
        evaluator.load_into(empty())
        trainer.publish(model(3), 3)
        # Within the commit's millisecond, its lag is still 0 s.
        eventually(lambda: "subscriber_lagging" in [alarm.name for alarm in client.alarms()])
