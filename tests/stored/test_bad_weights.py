"""Files under --weights-dir that must never be served."""

import shutil
import struct

import pytest
import xxhash

import unstick
from support.sidecar import eventually
from support.stored import files, loads, model, publish_from, refusal
from support.weights import publish


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def with_other_weights(data):
    """Its own checksum is right, so only the ledger can tell."""
    start = 32 + struct.unpack_from("<Q", data, 16)[0]
    weights = flip(data[start:-8], 100)
    return data[:start] + weights + struct.pack("<Q", xxhash.xxh3_64_intdigest(weights))


DAMAGE = {
    "its data does not match its checksum": lambda data: flip(data, len(data) // 2),
    "the header of": lambda data: flip(data, 40),
    "is truncated: it has": lambda data: data[:-1],
    "is truncated at byte 0": lambda data: b"",
    "is damaged: it has": lambda data: data + b"x",
    "is not a file of Unstick's weights": lambda data: flip(data, 0),
    "has format 2, and this release reads up to 1": lambda data: data[:8] + b"\2" + data[9:],
    "does not have the ledger's digest": with_other_weights,
}


def test_each_kind_of_damage_is_refused_and_logged(keeping, folder, log):
    sidecar = keeping()
    for number in range(len(DAMAGE)):
        publish(sidecar, model(1), 1, run=str(number))
    sidecar.stop()
    for path, damage in zip(files(folder), DAMAGE.values(), strict=True):
        path.write_bytes(damage(path.read_bytes()))
    sidecar.start()
    for number, cause in enumerate(DAMAGE):
        assert cause in refusal(sidecar.address, run=str(number))
    eventually(lambda: all(cause in log() for cause in DAMAGE))

    assert publish(sidecar, model(1), 1, run="0") == 1  # Which also replaces the file.
    sidecar.stop()
    sidecar.start()
    assert loads(sidecar.address, 1, run="0")


def test_another_ledgers_files_are_neither_served_nor_removed(keeping, folder, log):
    first = keeping()
    publish(first, model(1), 1)
    first.stop()
    (theirs,) = files(folder)
    second = keeping()
    publish(second, model(1), 1)
    eventually(lambda: f"{theirs.parents[2]} belongs to another ledger" in log())
    second.stop()
    (ours,) = set(files(folder)) - {theirs}
    shutil.copy(theirs, ours)
    second.start()
    assert "it belongs to another ledger" in refusal(second.address)


def test_a_ledger_from_a_backup_takes_no_file_of_the_history_it_lost(keeping, folder, tmp_path):
    sidecar = keeping()
    ledger = sidecar.directory / "ledger.sqlite"
    publish(sidecar, model(1), 1)
    sidecar.stop()
    shutil.copy(ledger, tmp_path / "backup")
    sidecar.start()
    publish(sidecar, model(2), 2)
    sidecar.stop()
    (path,) = files(folder, 2)
    lost = path.read_bytes()
    shutil.copy(tmp_path / "backup", ledger)
    sidecar.start()
    assert loads(sidecar.address, 1)
    assert publish(sidecar, model(3), 3) == 2
    sidecar.stop()
    path.write_bytes(lost)
    shutil.copy(path, files(folder, 1)[0])
    sidecar.start()
    assert "and the ledger has" in refusal(sidecar.address)
    assert "it holds version 2 of run 'default'" in refusal(sidecar.address, version=1)


@pytest.fixture
def replicas(keeping):
    """Two sidecars that have each written the whole of version 1, and have stopped."""
    head = keeping()
    member = keeping("--join", head.address)
    publish_from([head.address, member.address], 1, lambda w, _: unstick.Shard(w, w.shape, start=0))
    member.stop()
    head.stop()
    return head, member


def test_a_replica_stands_in_for_a_damaged_one(replicas, folder):
    head, _ = replicas
    path, _ = files(folder)
    path.write_bytes(flip(path.read_bytes(), 1000))
    head.start()
    assert loads(head.address, 1)


def test_a_replica_with_other_weights_is_left_out(replicas, folder, log):
    head, member = replicas
    _, path = files(folder)
    path.write_bytes(with_other_weights(path.read_bytes()))
    head.start()
    assert loads(head.address, 1)
    member.start()
    eventually(lambda: "the parts disagree on tensor 'a'" in log())
    assert loads(member.address, 1)
