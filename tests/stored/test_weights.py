"""--weights-dir: what reaches the disk, and what is served after a restart."""

import shutil
import signal
import stat

import numpy as np
import pytest

import unstick
from support import contract, web
from support.scripted_engine import ScriptedEngine
from support.sidecar import eventually, fails
from support.stored import files, loads, model, publish_from, refusal, served, versions_in
from support.weights import fetch, masters, publish, same


def publish_and_keep(sidecar, folder, step, **options):
    version = publish(sidecar, model(step), step, **options)
    eventually(lambda: files(folder, version.number))


def test_an_engine_is_served_after_a_crash_with_no_trainer(keeping, folder):
    sidecar, engine = keeping(), ScriptedEngine()
    try:
        publish_and_keep(sidecar, folder, 1)
        with unstick.Client(sidecar.address) as client:
            client.add_engine(engine.url)
            client.wait_for_engines()
        sidecar.stop(signal.SIGKILL)
        engine.stop()
        engine.start()
        sidecar.start()
        with unstick.Client(sidecar.address) as client:
            assert client.wait_for_engines()[0].serving == 1
            assert client.status().current.weights_held
        assert engine.holds(served(1))
    finally:
        engine.stop()
    changed = sum(int((served(2)[name] != bits).sum()) for name, bits in served(1).items())
    assert publish(sidecar, model(2), 2).counts.changed == changed
    assert loads(sidecar.address, 2)


def test_a_stop_keeps_each_runs_last_version_with_all_its_dtypes(keeping, folder):
    large = masters(5_000_001)  # More than the sidecar reads or writes at a time.
    kept = {"flags": np.arange(3, dtype=np.uint8), "ids": np.arange(5), "none": masters(0)}
    sidecar = keeping()
    publish(sidecar, model(1), 1, run="../odd name")
    publish(sidecar, kept | {"large": large}, 4)
    before = fetch(sidecar)
    assert sidecar.stop() == 0
    sidecar.start()
    assert loads(sidecar.address, 1, run="../odd name")
    eventually(lambda: sidecar.json("versions")[0]["weights_held"])
    after = fetch(sidecar)
    assert all(same(after[name], before[name]) for name in before)
    assert same(after["large"][:999], contract.stochastic(large[:999], "large", tick=4))
    assert len(files(folder)) == 2
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in folder.rglob("*"))


def test_a_file_that_comes_late_is_found(keeping, folder, tmp_path):
    sidecar = keeping()
    publish_and_keep(sidecar, folder, 1)
    assert sidecar.stop() == 0
    (file,) = files(folder)
    shutil.move(file, tmp_path / "aside")
    sidecar.start()
    assert "has no file of it" in refusal(sidecar.address)
    shutil.move(tmp_path / "aside", file)
    eventually(lambda: sidecar.json("versions")[0]["weights_held"])
    assert loads(sidecar.address, 1)


def test_older_versions_load_by_number_while_they_are_kept(keeping, folder, tmp_path):
    sidecar = keeping("--weights-kept", "3")
    for step in range(1, 5):
        publish_and_keep(sidecar, folder, step)
    eventually(lambda: versions_in(folder) == [2, 3, 4])
    assert loads(sidecar.address, 2, version=2)
    sidecar.cli("pull", tmp_path / "out.safetensors", "--version", 3, "--timeout", 60)
    assert served(3)["a"].tobytes() in (tmp_path / "out.safetensors").read_bytes()
    assert "has no file of it" in refusal(sidecar.address, version=1)
    assert loads(sidecar.address, 4)
    publish_and_keep(sidecar, folder, 5, seed=9, afresh=True)
    assert "started afresh" in refusal(sidecar.address, version=4)
    assert loads(sidecar.address, 5, seed=9)


def test_a_stalled_disk_holds_up_no_step_and_skips_to_the_newest(keeping, folder, gates):
    sidecar = keeping("--weights-kept", "9", env=gates.env)
    gates.close("write")
    with unstick.Publisher(sidecar.address) as trainer:
        trainer.publish(model(1), 1)
        one_copy = sidecar.json("status")["sidecar"]["memory_used"]
        gates.wait_at("write")
        for step in range(2, 9):
            trainer.publish(model(step), step)
            assert loads(sidecar.address, step)
        assert sidecar.json("status")["sidecar"]["memory_used"] == 3 * one_copy
    sidecar.process.terminate()
    gates.open()
    assert sidecar.process.wait(60) == 0
    assert versions_in(folder) in ([8], [1, 8])  # A stop abandons all but the newest.
    sidecar.start()
    assert loads(sidecar.address, 8)


def test_a_slow_write_keeps_its_version_through_steps_and_a_new_coordinator(
    serve, keeping, folder, gates
):
    coordinator = serve(command="coordinator")
    sidecar = keeping("--join", coordinator.address, env=gates.env)
    gates.close("write")
    publish(sidecar, model(1), 1)
    gates.wait_at("write")
    for step in range(2, 6):
        publish(sidecar, model(step), step)
    coordinator.restart()
    eventually(lambda: coordinator.json("status")["members"])
    with pytest.raises(unstick.DeadlineError, match=r"waits for sidecar '.*' to read it from disk"):
        loads(sidecar.address, 5, timeout=2)  # With 0 it waits as long, and the client 1 s more.
    gates.open()
    assert loads(sidecar.address, 5)
    assert versions_in(folder) == [1, 5]
    assert loads(sidecar.address, 1, version=1)


def test_no_older_version_stands_in_for_one_that_a_crash_lost(keeping, folder, gates):
    sidecar = keeping(env=gates.env)
    publish_and_keep(sidecar, folder, 1)
    gates.close("disk.written")
    publish(sidecar, model(2), 2)
    gates.wait_at("disk.written")
    sidecar.stop(signal.SIGKILL)
    gates.open()
    sidecar.start()
    assert "version 1 has files on disk" in refusal(sidecar.address)
    assert loads(sidecar.address, 1, version=1)
    publish_and_keep(sidecar, folder, 2)
    assert loads(sidecar.address, 2, version=2)
    assert not list(folder.rglob("partial"))


def test_a_full_disk_fails_no_commit_and_is_tried_again(serve, small_disk, log):
    flags = ("--name", "a", "--weights-dir", small_disk.path, *web.ANY_PORT)
    sidecar = serve(*flags, prefix=small_disk.prefix)
    publish_and_keep(sidecar, small_disk.outside, 1)
    assert sidecar.member("a")["disk_failure"] is None
    small_disk.fill(leaving=1 << 20)  # That much is left for a ledger.
    assert publish(sidecar, model(2), 2) == 2
    eventually(lambda: " is full" in log())
    eventually(lambda: "error run 'default': version 2 is NOT on disk" in log())
    assert loads(sidecar.address, 2)
    assert versions_in(small_disk.outside) == [1]
    assert " is full" in eventually(lambda: sidecar.member("a")["disk_failure"])
    assert "sidecar 'a': run 'default': version 2 is NOT on disk" in sidecar.cli("status")
    assert web.Metrics(sidecar)("sidecar_disk_failing") == 1
    assert web.Metrics(sidecar)("alarms", kind="disk_failing") == 1
    assert "1 alarm (disk_failing): see `unstick doctor`" in sidecar.cli("status")
    small_disk.clear()
    eventually(lambda: versions_in(small_disk.outside) == [1, 2])
    eventually(lambda: web.Metrics(sidecar)("sidecar_disk_failing") == 0)


def test_a_directory_that_is_removed_is_made_again(keeping, folder):
    sidecar = keeping()
    publish_and_keep(sidecar, folder, 1)
    shutil.rmtree(folder)
    publish_and_keep(sidecar, folder, 2)


def test_a_directory_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    words = ["serve", "--listen", "127.0.0.1:0", "--weights-dir", tmp_path / "file/weights"]
    assert "--weights-dir: cannot create" in fails(*words)


def test_the_budget_holds_for_what_comes_from_disk(keeping, folder):
    sidecar = keeping()
    publish_and_keep(sidecar, folder, 1)
    sidecar.flags += ("--memory-budget", "8192")
    sidecar.restart()
    assert "raise --memory-budget" in refusal(sidecar.address)


@pytest.mark.parametrize("devices", ["cpu,cpu,cpu", "cuda:0,cuda:1,cuda:2"])
def test_a_host_restarts_whole(keeping, folder, devices, request):
    if "cuda" in devices:
        request.getfixturevalue("double")
    host = keeping("--devices", devices, command="host")
    addresses = [member["addresses"][0] for member in host.json("status")["members"]]
    publish_from(addresses[1:], 1)
    assert host.stop() == 0
    assert len(files(folder, 1)) == 2
    host.start()
    assert loads(host.address, 1)


def test_sidecars_restart_one_by_one(keeping, folder):
    head = keeping()
    member = keeping("--join", head.address)
    publish_from([head.address, member.address], 1)
    eventually(lambda: len(files(folder, 1)) == 2)
    member.stop(signal.SIGKILL)
    eventually(lambda: not head.run_status()["current"]["weights_held"])
    assert "no sidecar has read the rest of tensor 'a'" in refusal(head.address)
    member.start()
    assert loads(head.address, 1)
    member.restart()
    assert loads(member.address, 1)
    head.restart()
    assert loads(head.address, 1)


def test_a_late_writer_leaves_the_file_of_one_that_has_stopped(serve, keeping, folder, tmp_path):
    head = keeping()
    late = serve("--join", head.address, "--weights-dir", tmp_path / "link")
    (tmp_path / "link").rmdir()
    (tmp_path / "link").touch()  # So its writes fail for now.
    publish_from([head.address, late.address], 1)
    head.stop()
    (tmp_path / "new").symlink_to(folder)
    (tmp_path / "new").rename(tmp_path / "link")
    eventually(lambda: len(files(folder, 1)) == 2)
    head.start()
    assert loads(head.address, 1)


def test_a_step_that_was_published_again_by_fewer_ranks(keeping, folder):
    head = keeping()
    members = [keeping("--join", head.address) for _ in range(2)]
    addresses = [one.address for one in (head, *members)]
    publish_from(addresses, 1)
    eventually(lambda: len(files(folder, 1)) == 3)
    sizes = [path.stat().st_size for path in files(folder, 1)]
    assert publish_from(addresses[:2], 1) == 1
    eventually(lambda: sum(path.stat().st_size > max(sizes) for path in files(folder, 1)) == 2)
    head.restart()
    assert loads(head.address, 1)
