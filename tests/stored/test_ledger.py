"""The state directory: files kept from format 1, who may use it, and a full disk."""

import contextlib
import json
import shutil
import sqlite3
import stat
import subprocess

import pytest

import unstick
from support.scripted_engine import ScriptedEngine
from support.sidecar import EXECUTABLE, ROOT, Sidecar, eventually, fails, succeeds
from support.stored import loads, model, publish_from, served
from support.weights import publish
from unstick.v1 import engines_pb2

FORMAT_1 = ROOT / "tests/data/format-1"  # From make_fixture.py. Never make it again.


def within(old, new):
    """Whether `new` has all of `old`. A later release may say more."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(within, old, new))
    return new == (pytest.approx(old) if isinstance(old, float) else old)


def ledger_in(directory):
    return contextlib.closing(sqlite3.connect(directory / "ledger.sqlite", isolation_level=None))


@pytest.fixture
def engine():
    made = ScriptedEngine(api_key="key-of-the-fixture")
    yield made
    made.stop()


@pytest.fixture
def kept(short_path, engine):
    """A copy of the fixture, open to all as from a backup, whose engine is this test's own."""
    directory = shutil.copytree(FORMAT_1, short_path / "kept")
    with ledger_in(directory) as ledger:
        ((record,),) = ledger.execute("SELECT record FROM engines")
        spec = engines_pb2.EngineSpec.FromString(record)
        spec.url = engine.url
        ledger.execute("UPDATE engines SET record = ?", [spec.SerializeToString()])
    for path in directory.glob("*.sqlite"):
        path.chmod(0o666)
    return directory


def test_a_ledger_and_statistics_of_format_1_are_whole_and_go_on(kept, engine):
    expected = json.loads((kept / "expected.json").read_text())
    with Sidecar(kept) as sidecar, unstick.Client(sidecar.address) as client:
        assert sidecar.json("status")["sidecar"]["ledger_id"] == expected["ledger_id"]
        assert len(expected["answers"]) == 3
        for words, answer in expected["answers"]:
            assert within(answer, sidecar.json(*words)), words
        version = publish(sidecar, model(4), 4)
        # It inherits the seed. Epoch 4 was given to a launch that never committed.
        assert (version.number, version.seed, version.epoch) == (4, 7, 5)
        (status,) = client.wait_for_engines()
        assert (status.name, status.serving, status.serve_share) == ("kept", 4, 0.75)
        assert engine.holds(served(4, seed=7))
        assert len(sidecar.json("stats", "--from", 1)) == 4
        assert publish(sidecar, model(2), 2, run="half").mode == "fp16"

        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in kept.glob("*.sqlite*")}
        assert modes.keys() >= {"ledger.sqlite", "ledger.sqlite-wal", "statistics.sqlite"}
        assert set(modes.values()) == {0o600}


def test_weights_of_format_1_are_served(kept, serve, engine):
    flags = "--weights-dir", kept / "weights"
    with Sidecar(kept, *flags) as head, unstick.Client(head.address) as client:
        member = serve("--join", head.address, *flags)
        assert client.wait_for_engines()[0].serving == 3
        assert engine.holds(served(3, seed=7))
        assert loads(member.address, 2, seed=7, version=2)
        assert publish_from([head.address, member.address], 4) == 4


def test_files_of_format_1_are_listed_pinned_rolled_back_to_and_deleted(kept, serve, engine):
    flags = "--weights-dir", kept / "weights"
    with Sidecar(kept, *flags) as head, unstick.Client(head.address) as client:
        serve("--join", head.address, *flags)
        client.wait_for_engines()
        assert [one.on_disk for one in client.versions()] == [False, True, True]
        client.pin(2)
        assert client.wait_for_engines(client.rollback(2))[0].serving == 4
        assert engine.holds(served(2, seed=7))
        client.delete_run("half")
        eventually(lambda: [path.name for path in kept.glob("weights/*/*")] == ["run-default"])
        head.restart()
        assert loads(head.address, 2, seed=7, version=2)
        assert [run["pinned"] for run in head.json("runs", "list")] == [[2]]


@pytest.mark.parametrize("source", ["file", "pipe", "python"])
def test_an_api_key_from_a_file_is_not_in_the_ledger(sidecar, engine, tmp_path, source):
    key = tmp_path / "key"
    key.write_text("key-of-the-fixture\n")
    add = ["engines", "add", engine.url, "--address", sidecar.address, "--api-key-file"]
    if source == "python":
        with unstick.Client(sidecar.address) as client:
            client.add_engine(engine.url, api_key_file=key)
    else:
        succeeds(*add, key if source == "file" else "/dev/stdin", input=key.read_text())
    sidecar.restart()
    publish(sidecar, model(1), 1)
    sidecar.cli("engines", "wait")
    assert engine.holds(served(1))

    def holders():
        return [
            path
            for path in sidecar.directory.iterdir()
            if path.is_file() and b"key-of-the-fixture" in path.read_bytes()
        ]

    copies = [(path.suffix, stat.S_IMODE(path.stat().st_mode)) for path in holders()]
    assert copies == ([(".key", 0o600)] if source == "pipe" else [])
    sidecar.cli("engines", "remove", engine.url)
    assert holders() == []


def test_a_key_file_that_has_gone_is_named_and_stops_no_start(sidecar, engine, tmp_path, log):
    (tmp_path / "key").write_text("key-of-the-fixture")
    sidecar.cli("engines", "add", engine.url, "--api-key-file", tmp_path / "key")
    (tmp_path / "key").unlink()
    sidecar.restart()
    eventually(lambda: f"has no API key until it is added again: cannot open {tmp_path}" in log())


def test_each_new_ledger_is_private_and_has_an_identity_that_lasts(serve):
    def identity(sidecar):
        return sidecar.json("status")["sidecar"]["ledger_id"]

    one, other = serve(), serve()
    before = identity(one)
    one.restart()
    assert identity(one) == before != identity(other)
    assert {stat.S_IMODE(path.stat().st_mode) for path in one.directory.glob("ledger.*")} == {0o600}
    with ledger_in(one.directory) as ledger:
        assert list(ledger.execute("PRAGMA user_version")) == [(1,)]


def test_a_second_coordinator_is_refused(serve, short_path):
    first = serve(command="coordinator")
    words = ["--listen", f"unix:{short_path}/other", "--state-dir", first.directory]
    assert "another coordinator" in fails("coordinator", *words)
    assert first.json("status")["runs"] == []


def test_a_full_disk_refuses_the_step_until_there_is_room(small_disk):
    directory = small_disk.path.parent / "sockets"
    directory.mkdir()
    for name in ("ledger.sqlite", "statistics.sqlite"):
        (directory / name).symlink_to(small_disk.path / name)
    with Sidecar(directory, prefix=small_disk.prefix) as sidecar:
        with unstick.Publisher(sidecar.address) as trainer:
            trainer.publish(model(1), 1)
            small_disk.fill()
            for step in (2, 3):
                with pytest.raises(
                    unstick.UnstickError,
                    match=f"step {step} was refused: the ledger .*disk is full",
                ):
                    trainer.publish(model(step), step)
                assert loads(sidecar.address, 1)
            small_disk.clear()
            assert trainer.publish(model(4), 4) == 2
        assert loads(sidecar.address, 4)
        sidecar.restart()
        assert [version["step"] for version in sidecar.json("versions")] == [1, 4]


def test_a_start_on_a_full_disk_names_the_cause(small_disk):
    shutil.copy(next(FORMAT_1.rglob("ledger.sqlite")), small_disk.outside)
    small_disk.fill()
    words = ["coordinator", "--listen", "127.0.0.1:0", "--state-dir", small_disk.path]
    command = [*small_disk.prefix, EXECUTABLE, *words]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    assert "ledger.sqlite: disk I/O error: No space left on device" in result.stderr
