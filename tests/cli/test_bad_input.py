"""Each failure is one message that names the cause, and leaves nothing behind."""

import json
import resource
import signal
import subprocess

import numpy as np
import pytest
import torch
from safetensors.numpy import save, save_file

from support.sidecar import EXECUTABLE, eventually, fails, freeze, succeeds
from support.weights import masters, publish
from unstick import shared_copy

GOOD = save({"a": masters(4), "b": masters(2, 3)})


def header(size=16, **changes):
    entry = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}
    return raw({"a": entry | changes}, size)


def raw(entries, size):
    text = json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + bytes(size)


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def refused_everywhere(sidecar, source, tmp_path):
    before = tree(tmp_path)
    messages = [
        sidecar.fails("push", source, "--step", 1),
        fails("round", source, tmp_path / "out.safetensors", "--step", 1),
        fails("round", source, tmp_path / "out", "--step", 1),
    ]
    assert tree(tmp_path) == before
    assert sidecar.json("status")["runs"] == []
    return messages


ONE = {"dtype": "F32", "shape": [4], "data_offsets": [0, 16]}
BAD_FILES = {
    "empty": (b"", "truncated"),
    "cut in the length": (GOOD[:5], "truncated"),
    "cut in the header": (GOOD[:30], "truncated"),
    "cut in the data": (GOOD[:-1], "truncated: tensor 'b'"),
    "trailing bytes": (GOOD + b"xx", "last 2 bytes"),
    "huge header": (b"\xff" * 8 + GOOD[8:], "header lies"),
    "not JSON": (GOOD[:9] + b"?" + GOOD[10:], "not a JSON object"),
    "deep JSON": (
        (200_007).to_bytes(8, "little") + b'{"a": ' + b"[" * 10**5 + b"]" * 10**5 + b"}",
        "'a' lacks",
    ),
    "wrong size": (header(shape=[5]), "takes 20 bytes, but the header gives it 16"),
    "negative shape": (header(shape=[-4]), "lacks a valid"),
    "overflowing shape": (header(shape=[2**62 + 1, 4]), "above the limit"),
    "reversed offsets": (header(data_offsets=[16, 0]), "lacks a valid"),
    "hole": (header(20, data_offsets=[4, 20]), "hole before"),
    "overlap": (raw({"a": ONE, "b": ONE}, 16), "overlap"),
    "unknown dtype": (header(dtype="F6_E2M3"), "'F6_E2M3', which is not supported"),
    "no tensors": (raw({}, 0), "no tensors"),
    "escape in a name": (raw({"\x1b[2J": ONE}, 16), r"'\x1b[2J'"),
    "NaN": (save({"z": np.array([[0, 0], [np.nan, 0]], "f4")}), "index 2, element [1, 0]"),
    "infinity": (save({"z": np.array([0, -np.inf], "f4")}), "'z' has a NaN or an infinity"),
    "Git LFS": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "text": (b"hello, this is no model", "not a safetensors file"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_bad_files(sidecar, tmp_path, case):
    content, cause = BAD_FILES[case]
    (tmp_path / "in.safetensors").write_bytes(content)
    for message in refused_everywhere(sidecar, tmp_path / "in.safetensors", tmp_path):
        assert cause in message


@pytest.mark.parametrize("name", ["model.pt", "renamed.safetensors"])
@pytest.mark.parametrize("zipped", [True, False])
def test_pickles(sidecar, tmp_path, name, zipped):
    torch.save({"w": torch.ones(2)}, tmp_path / name, _use_new_zipfile_serialization=zipped)
    for message in refused_everywhere(sidecar, tmp_path / name, tmp_path):
        assert "pickle" in message


def index(**weight_map):
    return {"model.safetensors.index.json": json.dumps({"weight_map": weight_map}).encode()}


BAD_FOLDERS = {
    "nothing": ({}, "no .safetensors file"),
    "pickle": ({"pytorch_model.bin": b"PK"}, "pickle"),
    "missing part": (
        {"model-00001-of-00002.safetensors": GOOD},
        "00002-of-00002.safetensors' is missing",
    ),
    "missing indexed file": (index(a="gone.safetensors"), "gone.safetensors: No such file"),
    "missing tensor": (index(c="x.safetensors") | {"x.safetensors": GOOD}, "tensor 'c'"),
    "index leaves the folder": (index(a="../x.safetensors"), "not a file of the folder"),
    "broken index": ({"model.safetensors.index.json": b"{"}, "weight_map"),
    "stale file": (index(a="x.safetensors") | {"model.safetensors": GOOD}, "stale"),
    "twice": ({"x.safetensors": GOOD, "y.safetensors": GOOD}, "'a' is in both"),
    "trailing comma": (
        {"model.safetensors": GOOD, "config.json": b'{"a": 1,}'},
        "config.json is not JSON in UTF-8: parse error at line 1, column 9",
    ),
    "UTF-16 config": (
        {"model.safetensors": GOOD, "config.json": "{}".encode("utf-16")},
        "config.json is not JSON in UTF-8",
    ),
    "deep config": (
        {"model.safetensors": GOOD, "config.json": b'{"a":' * 65 + b"1" + b"}" * 65},
        "more than 64 levels",
    ),
    "adapter and model": (
        {"model.safetensors": GOOD, "adapter_config.json": b"{}"},
        "both a PEFT adapter's adapter_config.json and a whole model's model.safetensors",
    ),
    "adapter with no weights": ({"adapter_config.json": b"{}"}, "no adapter_model.safetensors"),
    "pickled adapter": ({"adapter_config.json": b"{}", "adapter_model.bin": b"x"}, "pickle"),
    "adapter's config": (
        {"adapter_model.safetensors": GOOD, "adapter_config.json": b"{"},
        "adapter_config.json is not JSON",
    ),
}


@pytest.mark.parametrize("case", BAD_FOLDERS)
def test_bad_folders(sidecar, tmp_path, case):
    files, cause = BAD_FOLDERS[case]
    (tmp_path / "in").mkdir()
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    for message in refused_everywhere(sidecar, tmp_path / "in", tmp_path):
        assert cause in message


@pytest.fixture
def good(tmp_path):
    (tmp_path / "in.safetensors").write_bytes(GOOD)
    return tmp_path / "in.safetensors"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "--step is required"),
        (["--step", "-1"], "not a whole number"),
        (["--step", "1e3"], "not a whole number"),
        (["--step", 1, "--seed", 2**64], "not a whole number"),
        (["--step", 1, "--mode", "fast"], "--mode"),
        (["--step", 1, "--mode", "held", "--redraw-every", 2], "only to mode stochastic"),
        (["--step", 1, "--tie", "a"], "two or more names"),
        (["--step", 1, "--bogus"], "--bogus"),
    ],
)
def test_bad_flags(good, tmp_path, flags, cause):
    assert cause in fails("round", good, tmp_path / "out", *flags)


def test_no_sidecar_or_no_address(good, short_path):
    message = fails("push", good, "--step", 1, "--address", f"unix:{short_path}/nobody")
    assert f"no sidecar answered at unix:{short_path}/nobody" in message
    assert "'psuh' is not a command" in fails("psuh", good)
    assert "HOST:PORT or unix:PATH" in fails("status", "--address", "nowhere")


def test_versions_that_are_not_there(sidecar, good, tmp_path):
    out = tmp_path / "out"
    assert "run 'default' has no versions" in sidecar.fails("pull", out)
    for step in (1, 2):
        sidecar.cli("push", good, "--step", step)
    assert "version 1 of run 'default' are gone" in sidecar.fails("pull", out, "--version", 1)
    assert "is at version 2" in sidecar.fails("pull", out, "--version", 3)
    for command in [["pull", out], ["status"], ["versions"]]:
        assert "these have: 'default'" in sidecar.fails(*command, "--run", "typo")
    assert "seed is 1, not 0" in sidecar.fails("push", good, "--step", 3, "--seed", 1)
    assert list(tmp_path.iterdir()) == [good]


def test_only_an_earlier_output_is_replaced(good, tmp_path):
    def into(out, *flags):
        return "round", good, tmp_path / out, "--step", 1, *flags

    for out in ["ours", "ours.safetensors"] * 2 + ["resaved"]:
        succeeds(*into(out))
    (tmp_path / "ours/notes.md").write_text("mine")
    (tmp_path / "resaved/model.safetensors").write_bytes(GOOD)
    (tmp_path / "theirs.safetensors").write_bytes(GOOD)
    (tmp_path / "link.safetensors").symlink_to(good)
    before = tree(tmp_path)
    assert "'notes.md', which Unstick did not write" in fails(*into("ours", "--overwrite"))
    assert "'model.safetensors', which Unstick did not write" in fails(*into("resaved"))
    assert "--overwrite" in fails(*into("theirs.safetensors"))
    for out in ["in.safetensors", "link.safetensors", "."]:
        assert "the checkpoint itself" in fails(*into(out, "--overwrite"))
    assert ".safetensors file or a folder" in fails(*into("out.pt"))
    assert "current folder" in fails("round", good, ".", "--step", 1, cwd=tmp_path / "ours")
    assert "Not a directory" in fails(*into("in.safetensors/out"))
    assert tree(tmp_path) == before
    succeeds(*into("theirs.safetensors", "--overwrite"))
    succeeds(*into("new/folders/out"))


@pytest.mark.parametrize("out", ["out", "out.safetensors"])
def test_a_failed_write_keeps_the_earlier_output(sidecar, tmp_path, out):
    publish(sidecar, {"w": masters(100_000)}, 1)
    sidecar.cli("pull", tmp_path / out)
    before = tree(tmp_path)
    publish(sidecar, {"w": masters(100_000)}, 2)
    message = fails(
        *["pull", tmp_path / out, "--address", sidecar.address],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
    )
    assert f"cannot write {tmp_path / out}: File too large" in message
    assert tree(tmp_path) == before


@pytest.mark.parametrize("victim", ["pull", "sidecar"])
def test_an_interrupted_pull_leaves_nothing(serve, tmp_path, victim):
    sidecar = serve("--chunk-size", "64")  # So that it takes long.
    publish(sidecar, shared_copy({"w": masters(8_000_000)}))  # Read in place, in no chunks.
    words = ["pull", tmp_path / "out", "--transport", "stream", "--address", sidecar.address]
    with subprocess.Popen([EXECUTABLE, *words], stderr=subprocess.PIPE, text=True) as pull:
        eventually(lambda: any(tmp_path.iterdir()))
        freeze(sidecar.process.pid)
        if victim == "pull":
            pull.terminate()
            assert pull.wait() == -signal.SIGTERM
            sidecar.process.send_signal(signal.SIGCONT)
        else:
            sidecar.stop(signal.SIGKILL)
            assert pull.wait() == 1
            assert "no sidecar answered" in pull.stderr.read()
    assert not any(tmp_path.iterdir())


def test_a_checkpoint_that_changes_during_a_push_is_refused(serve, tmp_path):
    sidecar, source = serve("--chunk-size", "64"), tmp_path / "in.safetensors"
    save_file({"w": masters(2_000_000)}, source)
    words = ["push", source, "--step", "1", "--address", sidecar.address]
    with subprocess.Popen([EXECUTABLE, *words], stderr=subprocess.PIPE, text=True) as push:
        sidecar.wait_for_step(waiting_for=[0])
        with source.open("r+b") as file:
            file.seek(-4, 2)
            file.write(bytes(4))
        assert "changed while it was being read" in push.stderr.read()
    eventually(lambda: sidecar.json("status")["runs"] == [])
