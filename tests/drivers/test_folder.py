"""The route for any other server: a folder for each version, and a call to reload it."""

import stat
import threading
from pathlib import Path

import pytest

import unstick
from support import weights
from support.sidecar import eventually


@pytest.fixture
def other(toy):
    """It has one route, and keeps each call's body with the weights that it found."""
    engine = toy()
    engine.reloads = []

    def reload(body):
        folder = Path(body.get("model_path") or body["at"][0])
        engine.reloads.append((body, (folder / "model.safetensors").read_bytes()))

    engine.routes = {"/reload": reload}
    return engine


def versions_in(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def test_an_fp16_run_earns_a_note_on_the_engines_dtype(sidecar, client, other, tmp_path):
    weights.publish(sidecar, {"w": weights.masters(9)}, mode="fp16")
    client.add_engine(other.url, folder=tmp_path, reload_path="/reload")
    client.wait_for_engines()
    (note,) = client.notes()
    assert "--dtype float16" in note.fix
    assert not client.alarms()


def test_each_version_is_whole_when_it_is_announced_and_the_last_are_kept(
    sidecar, client, other, publish, tmp_path
):
    folder = tmp_path / 'odd "{version}" name'
    folder.mkdir(mode=0o750)
    body = {"at": ["{path}"], "v": "v{version}", "n": 1}
    client.add_engine(other.url, folder=folder, reload_path="/reload", reload_body=body)
    for step in range(1, 5):
        publish(step)
        (status,) = client.wait_for_engines()
        sidecar.cli("pull", tmp_path / "pulled")
        assert other.reloads[-1] == (
            {"at": [f"{folder}/version-{step}"], "v": f"v{step}", "n": 1},
            (tmp_path / "pulled/model.safetensors").read_bytes(),
        )
        if step == 1:
            (folder / "version-1/notes.md").write_text("mine")
    assert (status.kind, status.route, status.verification) == ("other", "folder", "unverified")
    assert versions_in(folder) == ["version-1", "version-3", "version-4"]
    assert stat.S_IMODE((folder / "version-4/model.safetensors").stat().st_mode) == 0o640


@pytest.mark.parametrize("answer", [(500, {"error": "no"}), {"success": False, "message": "no"}])
def test_a_reload_that_fails_is_retried(client, other, publish, tmp_path, answer):
    reload, other.routes["/reload"] = other.routes["/reload"], lambda _: answer
    publish(1)
    client.add_engine(other.url, folder=tmp_path, reload_path="/reload")
    assert eventually(lambda: client.engines()[0].error).endswith(": no")
    other.routes["/reload"] = reload
    assert client.wait_for_engines()[0].serving == 1
    assert other.reloads[0][0] == {"model_path": f"{tmp_path}/version-1", "weight_version": "1"}


def test_a_version_stays_while_another_engine_needs_it(client, other, toy, publish, tmp_path):
    slow, go_on = toy(), threading.Event()
    slow.routes = {"/reload": lambda _: go_on.wait(60)}
    for engine in (slow, other):
        client.add_engine(engine.url, folder=tmp_path, keep_last=1, reload_path="/reload")
    for step in (1, 2, 3):
        publish(step)
        eventually(lambda step=step: slow.calls and step in [e.serving for e in client.engines()])
    assert versions_in(tmp_path) == ["version-1", "version-3"]
    go_on.set()
    client.wait_for_engines()
    assert versions_in(tmp_path) == ["version-3"]


def test_a_server_that_was_away_is_reloaded(client, other, publish, tmp_path):
    publish(1)
    client.add_engine(other.url, folder=tmp_path, reload_path="/reload")
    client.wait_for_engines()
    other.stop()
    with pytest.raises(unstick.DeadlineError, match=r"unreachable|yet to answer"):
        client.wait_for_engines(timeout=0.2)
    eventually(lambda: client.engines()[0].state == "unreachable")
    other.start()
    assert client.wait_for_engines()[0].loads == 2


def test_a_users_folder_or_another_runs_is_not_overwritten(client, other, publish, tmp_path):
    (tmp_path / "version-1").mkdir()
    (tmp_path / "version-1/thesis.tex").write_text("mine")
    publish(1)
    client.add_engine(other.url, folder=tmp_path, reload_path="/reload")
    assert "thesis.tex" in eventually(lambda: client.engines()[0].error)
    (tmp_path / ".run").write_text("theirs")
    eventually(lambda: "versions of run 'theirs'" in client.engines()[0].error)
    assert ((tmp_path / "version-1/thesis.tex").read_text(), other.reloads) == ("mine", [])
