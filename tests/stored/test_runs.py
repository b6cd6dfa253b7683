"""Runs end: they are deleted, shrink, give way to live ones, and forget old versions."""

import contextlib
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstick
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import eventually, memory_of
from support.stored import files, loads, model, publish_from, refusal, versions_in
from support.weights import BF16, masters, publish

MIB = 1 << 20
LARGE = {"w": masters(MIB // 2)}  # A copy of it is 1 MiB.
TIGHT = ("--memory-budget", 3 * MIB + MIB // 2, "--chunk-size", 65536)  # For one run's copies.
TIGHT = tuple(map(str, TIGHT))


def memory_used(sidecar):
    return sidecar.json("ping")["memory_used"]


def rows_of(sidecar, run):
    """How many the ledger and the statistics have."""
    count = 0
    for name, tables in [
        ("ledger", ["launches", "definitions", "versions", "pins"]),
        ("statistics", ["records"]),
    ]:
        with contextlib.closing(sqlite3.connect(sidecar.directory / f"{name}.sqlite")) as database:
            for table in tables:
                query = f"SELECT count(*) FROM {table} WHERE run = ?"
                count += database.execute(query, [run]).fetchone()[0]
    return count


def names(sidecar):
    return [run["name"] for run in sidecar.json("runs", "list")]


def run_folders(folder):
    """Unlike `files`, it enters none, so it cannot fail on one that is being removed."""
    return [path.name for path in folder.glob("*/*")]


def test_a_deleted_run_leaves_nothing_and_touches_no_other(keeping, folder):
    head = keeping()
    member = keeping("--join", head.address)
    publish(head, model(1), 1, run="stays")
    eventually(lambda: files(folder))
    before = memory_used(head)
    for step in (1, 2):
        publish_from([head.address, member.address], step, run="../goes")
    member.cli("pin", 2, "--run", "../goes")
    assert loads(member.address, 2, run="../goes")
    eventually(lambda: len(files(folder, 2)) == 2)
    (listed, _) = member.json("runs", "list")
    assert (listed["name"], listed["current"]["version"], listed["pinned"]) == ("../goes", 2, [2])
    assert "../goes  2  " in head.cli("runs", "list")

    assert (
        member.cli("runs", "delete", "../goes") == "deleted run '../goes', which had 2 versions\n"
    )
    assert names(head) == ["stays"] == [run["name"] for run in head.json("status")["runs"]]
    eventually(lambda: (memory_used(head), memory_used(member)) == (before, 0))
    eventually(lambda: run_folders(folder) == ["run-stays"])
    eventually(lambda: rows_of(head, "../goes") == 0)
    assert rows_of(head, "stays") > 0
    assert loads(member.address, 1, run="stays")
    assert "there is no run '../goes'" in head.fails("runs", "delete", "../goes")
    assert "run name" in head.fails("runs", "delete", "")


def test_a_run_in_use_is_not_deleted(sidecar):
    engine = ScriptedEngine()
    with contextlib.ExitStack() as stack:
        stack.callback(engine.stop)
        client = stack.enter_context(unstick.Client(sidecar.address))
        with unstick.Publisher(sidecar.address) as trainer:
            trainer.publish(model(1), 1)
            with pytest.raises(unstick.RefusedError, match="1 publishing rank: stop the trainer"):
                client.delete_run("default")
        client.add_engine(engine.url, name="gen")
        client.wait_for_engines()
        assert client.runs()[0].engines == 1
        with pytest.raises(unstick.RefusedError, match="has the engine 'gen'"):
            client.delete_run("default")
        client.remove_engine("gen")
        assert client.delete_run("default").current == 1
        assert client.runs() == []


def test_a_run_that_never_committed_is_listed_and_deleted(sidecar):
    with pytest.raises(unstick.RefusedError):
        publish(sidecar, {"w": np.full(3, np.nan, np.float32)})
    sidecar.restart()
    assert [(one["name"], one["current"]) for one in sidecar.json("runs", "list")] == [
        ("default", None)
    ]
    sidecar.cli("runs", "delete", "default")
    assert rows_of(sidecar, "default") == 0


def test_a_new_run_of_the_same_name_inherits_nothing(keeping, folder):
    sidecar = keeping()
    tensors = {name: np.zeros(shape, BF16) for name, shape in SHAPES.items()}
    with (
        unstick.Client(sidecar.address) as client,
        unstick.Subscriber(sidecar.address, name="left over") as subscriber,
    ):
        for step in (1, 2, 3):
            old = publish(sidecar, model(step), step, seed=5)
        subscriber.load_into(tensors)
        watch = client.watch(timeout=60)
        assert next(watch) == 3
        client.delete_run("default")
        with pytest.raises(unstick.NotFoundError, match="has been deleted"):
            next(watch)

        new = publish(sidecar, model(7), 7)
        assert (new.number, new.seed, new.epoch > old.epoch) == (1, 0, True)
        seen = client.status().subscribers[0].last_seen
        eventually(lambda: client.status().subscribers[0].last_seen > seen)
        assert client.status().subscribers[0].held is None
        assert subscriber.load_into(tensors, newer_than=old, timeout=60) == 1
        assert client.status().subscribers[0].held == 1
        assert sidecar.json("stats")["base_version"] == 1
    # The deleted run had a version 1 too.
    eventually(lambda: sidecar.json("versions")[0]["on_disk"] and len(run_folders(folder)) == 1)
    assert versions_in(folder) == [1]
    sidecar.restart()
    assert loads(sidecar.address, 7)


def test_a_trainer_that_was_away_does_not_bring_its_deleted_run_back(sidecar):
    with unstick.Publisher(sidecar.address) as trainer:
        trainer.publish(model(1), 1)
        sidecar.restart()
        sidecar.cli("runs", "delete", "default")
        with pytest.raises(unstick.ShutOutError, match="has been deleted"):
            trainer.publish(model(2), 2)
    assert names(sidecar) == []


def test_a_crash_midway_is_made_up_for_also_by_a_sidecar_that_was_away(serve, tmp_path, gates):
    head = serve("--weights-dir", tmp_path / "head", env=gates.env)
    member = serve("--join", head.address, "--weights-dir", tmp_path / "member")
    publish_from([head.address, member.address], 1)
    eventually(lambda: files(tmp_path / "head"))
    assert member.stop() == 0
    gates.close("coordinator.deleted")
    with ThreadPoolExecutor() as pool:
        deleting = pool.submit(head.fails, "runs", "delete", "default")
        gates.wait_at("coordinator.deleted")
        head.stop(signal.SIGKILL)
        assert "lost" in deleting.result()
    gates.open()
    assert rows_of(head, "default") > 0
    head.start()
    assert names(head) == []
    eventually(lambda: rows_of(head, "default") == 0 and not run_folders(tmp_path / "head"))

    publish(head, model(2), 2)
    # The new run's files are in the member's directory too, as if that were shared.
    (new,) = eventually(lambda: files(tmp_path / "head"))
    shutil.copytree(tmp_path / "head", tmp_path / "member", dirs_exist_ok=True)
    assert len(files(tmp_path / "member")) == 2
    member.start()
    eventually(lambda: run_folders(tmp_path / "member") == run_folders(tmp_path / "head"))
    assert files(tmp_path / "member") == [tmp_path / "member" / new.relative_to(tmp_path / "head")]


def test_runs_come_and_go_with_flat_memory_descriptors_and_disk(keeping, folder):
    """bench/many_runs.py does this with a thousand, and measures the heap and the disk too."""
    sidecar = keeping()

    def come_and_go(client, numbers):
        for run in map("run {}".format, numbers):
            for step in (1, 2):
                publish(sidecar, LARGE, step, run=run)
            with unstick.Subscriber(sidecar.address, run=run, name="e") as subscriber:
                subscriber.load_into({"w": np.zeros(MIB // 2, BF16)})
            client.delete_run(run)
        eventually(lambda: memory_used(sidecar) == 0 and not run_folders(folder))

    with unstick.Client(sidecar.address) as client:
        come_and_go(client, range(3))
        descriptors, shared = sidecar.descriptors(), memory_of(sidecar.process.pid, "RssShmem")
        come_and_go(client, range(3, 23))
        windows = 2  # Writes that overlapped may each have left one, of 8 MiB.
        eventually(lambda: sidecar.descriptors() <= descriptors + windows)
        assert memory_of(sidecar.process.pid, "RssShmem") <= shared + windows * 8 * MIB
    assert sidecar.json("status")["runs"] == []
    eventually(lambda: sum(rows_of(sidecar, f"run {n}") for n in range(23)) == 0)


def test_an_idle_run_shrinks_to_one_copy(serve):
    sidecar = serve("--idle-after", "1")
    with unstick.Publisher(sidecar.address) as trainer:
        for step in (1, 2):
            trainer.publish(LARGE, step)
        assert memory_used(sidecar) == 2 * MIB
    eventually(lambda: memory_used(sidecar) == MIB)
    assert sidecar.run_status()["current"]["weights_held"]


def takes_over(sidecar, run):
    """Publishes as soon as there is room. Returns the publisher's warning."""

    def attempt():
        with contextlib.suppress(unstick.ExhaustedError):
            return publish(sidecar, LARGE, 1, run=run)

    with pytest.warns(unstick.UnstickWarning) as caught:
        eventually(attempt)
    # It also catches what the collector says of other tests' leftovers.
    (warning,) = (one for one in caught if one.category is unstick.UnstickWarning)
    return str(warning.message)


def test_an_idle_run_gives_way_and_everybody_is_told_of_the_loss(serve, log, tmp_path):
    sidecar = serve("--idle-after", "1", *TIGHT)
    publish(sidecar, LARGE, 1, run="old")
    said = takes_over(sidecar, "new")
    assert "run 'old' was not in use, and has left memory to make room for run 'new'" in said
    assert "LOST" in said
    eventually(lambda: said in sidecar.cli("status", "--run", "old"))
    eventually(lambda: said in log())
    assert said in sidecar.fails("pull", tmp_path / "out.safetensors", "--run", "old")
    assert " gone " in sidecar.cli("versions", "--run", "old")
    sidecar.cli("runs", "delete", "new")
    eventually(lambda: memory_used(sidecar) == 0)
    assert publish(sidecar, LARGE, 1, run="old") == 1
    assert sidecar.json("status", "--run", "old")["runs"][0]["gave_way"] is None


@pytest.mark.parametrize("reason", ["recent", "pinned", "followed"])
def test_a_version_that_is_only_in_memory_stays_while_it_is_wanted(serve, reason):
    flags = ("--memory-budget", str(4 * MIB + MIB // 2), "--chunk-size", "65536")
    sidecar = serve("--idle-after", "600" if reason == "recent" else "1", *flags)
    with contextlib.ExitStack() as stack:
        publish(sidecar, LARGE, 1, run="old")
        if reason == "pinned":
            sidecar.cli("pin", 1, "--run", "old")
        if reason == "followed":
            stack.enter_context(unstick.Subscriber(sidecar.address, run="old"))
        if reason != "recent":  # Once a later run has shrunk, this one has had its time too.
            for step in (1, 2):
                publish(sidecar, {"w": masters(1024)}, step, run="clock")
            eventually(lambda: memory_used(sidecar) == MIB + 2048)
        with pytest.raises(unstick.ExhaustedError, match="unstick runs delete"):
            publish(sidecar, {"w": masters(5 * MIB // 8)}, 1, run="new")
    assert all(one["current"]["weights_held"] for one in sidecar.json("status")["runs"])


def test_runs_that_are_on_disk_take_turns_in_memory(keeping, tmp_path):
    sidecar = keeping(*TIGHT)
    first = publish(sidecar, LARGE, 1, run="old")
    assert "is read from disk when it is wanted" in takes_over(sidecar, "new")
    eventually(lambda: " disk " in sidecar.cli("versions", "--run", "old"))
    words = ["pull", tmp_path / "out.safetensors", "--run", "old", "--timeout", 60]
    assert sidecar.json(*words)["digest"] == first.digest
    eventually(lambda: " disk " in sidecar.cli("versions", "--run", "new"))


def test_finished_runs_cannot_take_all_descriptors(serve):
    sidecar = serve(prefix=["prlimit", "--nofile=96"])
    for run in range(12):
        publish(sidecar, model(1), 1, run=str(run))
    with pytest.raises(unstick.ExhaustedError, match=r"holds 12 runs, .* open files"):
        publish(sidecar, model(1), 1, run="one more")
    assert publish(sidecar, model(2), 2, run="0") == 2


def test_history_keeps_the_newest_versions_and_the_pinned(serve):
    sidecar = serve("--history", "3", "--alarm-versions", "1")
    tensors = {name: np.zeros(shape, BF16) for name, shape in SHAPES.items()}
    with (
        unstick.Client(sidecar.address) as client,
        unstick.Publisher(sidecar.address) as trainer,
        unstick.Subscriber(sidecar.address) as subscriber,
    ):
        trainer.publish(model(1), 1)
        subscriber.load_into(tensors)
        client.pin(trainer.publish(model(2), 2))
        rows = []
        for step in range(3, 13):
            trainer.publish(model(step), step)
            assert client.stats()["version"] == step
            rows.append(rows_of(sidecar, "default"))
        assert rows[-1] == rows[-4]
        assert client.versions() == [2, 10, 11, 12]
        assert [one["version"] for one in client.stats_range(1)] == [2, 10, 11, 12]
        assert sidecar.json("stats")["base_version"] == 1
        with pytest.raises(unstick.NotFoundError, match="older than --history"):
            client.stats(5)
        assert client.status().subscribers[0].lag.versions == 11
        assert loads(sidecar.address, 2, version=2)
        assert "are gone" in refusal(sidecar.address, version=5)
    sidecar.restart()
    assert publish(sidecar, model(13), 13) == 13


def test_no_run_waits_for_anothers_write_to_the_ledger(serve, gates):
    sidecar = serve(env=gates.env)
    with (
        unstick.Publisher(sidecar.address, run="slow") as slow,
        unstick.Client(sidecar.address, run="slow") as client,
        ThreadPoolExecutor() as pool,
    ):
        slow.publish(model(1), 1)
        gates.close("ledger.written", once=True)
        stalled = pool.submit(slow.publish, model(2), 2)
        try:
            gates.wait_at("ledger.written")
            assert publish(sidecar, model(3), 3) == 1
            assert loads(sidecar.address, 3)
            # What is not synced is not shown.
            assert client.versions() == [1]
            assert loads(sidecar.address, 1, run="slow")
            assert not stalled.done()
        finally:
            gates.open()
        assert stalled.result() == 2


def test_no_run_waits_for_anothers_files(keeping, folder, gates):
    sidecar = keeping(env=gates.env)
    gates.close("write", once=True)
    publish(sidecar, model(1), 1, run="slow")
    gates.wait_at("write")
    publish(sidecar, model(2), 2)
    eventually(lambda: sidecar.json("versions")[0]["on_disk"])
    assert [path.parts[-3] for path in files(folder)] == ["run-default"]
    sidecar.cli("runs", "delete", "slow")
    gates.open()
    eventually(lambda: run_folders(folder) == ["run-default"])
