"""push, pull and round, on the checkpoints that users have."""

import json
import os
import pty
import subprocess

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import save_file
from safetensors.torch import load_file, save_model
from safetensors.torch import save_file as save_torch

import unstick
from support import contract
from support.sidecar import EXECUTABLE, run, succeeds
from support.weights import chunk, masters, publish, same

MODEL = {
    "embed.weight": masters(7, 1001),
    "0.gate.weight": masters(2, 33),
    "0.up.weight": masters(18, 64),
    "positions": np.arange(11).reshape(11, 1),
}


def bits(tensor):
    return tensor.view(torch.uint16).numpy()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def checkpoint(tmp_path):
    save_file(MODEL, tmp_path / "in.safetensors")
    return tmp_path / "in.safetensors"


@pytest.mark.parametrize("mode", ["stochastic", "held", "nearest"])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_publishers_with_uneven_shards_give_the_bytes_of_round(
    threaded, sidecar, checkpoint, tmp_path, world_size, mode
):
    options = {"seed": 3, "mode": mode, "keep": ["*.gate.weight"], "world_size": world_size}
    ranks = [
        threaded(unstick.Publisher, sidecar.address, rank=r, **options) for r in range(world_size)
    ]
    for rank, process in enumerate(ranks):
        process.begin("publish", {n: chunk(t, rank, world_size) for n, t in MODEL.items()}, 7)
    (digest,) = {process.result().digest for process in ranks}

    pulled, rounded = tmp_path / "pulled.safetensors", tmp_path / "rounded.safetensors"
    sidecar.cli("pull", pulled)
    flags = ["--step", 7, "--seed", 3, "--mode", mode, "--json"]
    report = succeeds("round", "--keep", "*.gate.weight", checkpoint, rounded, *flags)
    assert pulled.read_bytes() == rounded.read_bytes()
    assert json.loads(report)["digest"] == digest


def test_push_and_pull_give_the_contracts_bits_and_record_how(
    sidecar, checkpoint, tmp_path, transport
):
    flags = ["--step", "010", "--seed", 5, "--redraw-every", 4, "--transport", transport]
    pushed = sidecar.json("push", checkpoint, *flags, "--keep", "0.g*", "--keep", "0.u*")
    out = tmp_path / "out.safetensors"
    assert sidecar.json("pull", out, "--transport", transport) == pushed
    served = load_file(out)
    expected = contract.stochastic(MODEL["embed.weight"], "embed.weight", seed=5, tick=2)
    assert same(bits(served.pop("embed.weight")), expected)
    assert len(served) == 3
    assert all(same(tensor.numpy(), MODEL[name]) for name, tensor in served.items())
    with safe_open(out, "pt") as file:
        assert file.metadata() == {
            "format": "pt",
            "unstick.digest": pushed["digest"],
            "unstick.mode": "stochastic",
            "unstick.redraw_every": "4",
            "unstick.seed": "5",
            "unstick.step": "10",
        }


def test_any_mix_of_dtypes(sidecar, tmp_path):
    names = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float64"
    names += " complex64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
    names += " float8_e8m0fnu float4_e2m1fn_x2"
    pattern = (torch.arange(72) % 2).to(torch.uint8).reshape(3, 24)
    tensors = {name: pattern.clone().view(getattr(torch, name)) for name in names.split()}
    tensors |= {"odd": torch.ones(3, dtype=torch.int8), "none": torch.ones(0, 2, dtype=torch.int8)}
    save_torch(tensors | {"scalar": torch.tensor(0.5)}, tmp_path / "in.safetensors")
    sidecar.cli("push", tmp_path / "in.safetensors", "--step", 0)
    sidecar.cli("pull", tmp_path / "out.safetensors")
    served = load_file(tmp_path / "out.safetensors")
    assert served["scalar"].dtype == torch.bfloat16
    assert served["scalar"].item() == 0.5
    for name, tensor in tensors.items():
        assert (served[name].dtype, served[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(served[name].view(torch.uint8), tensor.view(torch.uint8)), name


@pytest.mark.parametrize("indexed", [True, False])
def test_a_sharded_folder_with_or_without_an_index(sidecar, checkpoint, tmp_path, indexed):
    folder = tmp_path / "a model"
    (folder / "logs").mkdir(parents=True)
    index = {name: f"model-0000{i}-of-00004.safetensors" for i, name in enumerate(MODEL, 1)}
    for name, file in index.items():
        save_file({name: MODEL[name]}, folder / file)
    if indexed:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        save_file({"other": masters(3)}, folder / "consolidated.safetensors")
    (folder / "config.json").write_text('{"torch_dtype": "float32"}')
    (folder / "tokenizer.model").write_bytes(b"\0\xff")
    (folder / "optimizer.pt").write_bytes(b"\x80\x02")

    digest = sidecar.json("push", folder, "--step", 2)["digest"]
    assert sidecar.json("push", checkpoint, "--step", 2, "--run", "file")["digest"] == digest
    sidecar.cli("pull", tmp_path / "pulled")
    succeeds("round", folder, f"{tmp_path}/rounded/", "--step", 2)
    files = contents(tmp_path / "pulled")
    assert files == contents(tmp_path / "rounded")
    assert files.keys() == {"config.json", "model.safetensors", "tokenizer.model", "unstick.json"}
    assert files["config.json"] == b'{"torch_dtype": "bfloat16"}'
    assert files["tokenizer.model"] == b"\0\xff"

    publish(sidecar, MODEL, 2, run="python", files=folder)
    sidecar.cli("pull", tmp_path / "python", "--run", "python")
    assert contents(tmp_path / "python") == files

    sidecar.restart()
    publish(sidecar, MODEL, 3)
    sidecar.cli("pull", tmp_path / "pulled")
    assert contents(tmp_path / "pulled").keys() == files.keys(), "the run keeps its files"
    assert json.loads((tmp_path / "pulled/unstick.json").read_text())["step"] == 3


def test_ties_in_checkpoints_give_the_bytes_of_a_tied_model(sidecar, tmp_path):
    model = torch.nn.Module()
    model.lm_head = torch.nn.Linear(8, 50, bias=False)
    model.model = torch.nn.ModuleDict({"embed_tokens": torch.nn.Embedding(50, 8)})
    model.lm_head.weight = model.model.embed_tokens.weight
    publish(sidecar, model.state_dict())
    sidecar.cli("pull", tmp_path / "tied.safetensors")
    assert list(load_file(tmp_path / "tied.safetensors")) == ["model.embed_tokens.weight"]

    save_model(model, tmp_path / "head-only.safetensors")
    copies = tmp_path / "folder/model.safetensors"
    copies.parent.mkdir()
    save_torch({name: t.clone() for name, t in model.state_dict().items()}, copies)
    (tmp_path / "folder/config.json").write_text('{"tie_word_embeddings": true}')
    for source in [
        [tmp_path / "head-only.safetensors"],
        [copies, "--tie", "lm_head.weight=model.embed_tokens.weight"],
        [copies.parent],
        [tmp_path / "tied.safetensors"],
    ]:
        succeeds("round", *source, tmp_path / "out.safetensors", "--step", 1)
        assert (tmp_path / "out.safetensors").read_bytes() == (
            tmp_path / "tied.safetensors"
        ).read_bytes()


def test_a_folder_without_a_config_comes_with_a_warning(checkpoint, tmp_path):
    result = run("round", checkpoint, tmp_path / "out", "--step", 0)
    assert result.returncode == 0
    assert "no config.json" in result.stderr


def test_large_checkpoints_are_streamed_within_promised_memory(serve, tmp_path):
    sidecar, elements = serve(), 64 << 20
    big = tmp_path / "big.safetensors"
    save_file({"w": np.full(elements, 0.02, np.float32)}, big)
    idle = sidecar.memory("VmHWM")
    for words in [
        *(["push", big, "--step", step, "--address", sidecar.address] for step in range(4)),
        ["pull", tmp_path / "out.safetensors", "--address", sidecar.address],
        ["round", big, tmp_path / "out.safetensors", "--step", 0],
    ]:
        # A process that allocates little of its own, since ru_maxrss survives exec.
        timed = ["/usr/bin/time", "-f", "%M", EXECUTABLE, *map(str, words)]
        peak = int(subprocess.run(timed, capture_output=True, check=True).stderr.split()[-1])
        assert 1024 * peak < elements, f"{words[0]} held over half of the served model"
    assert sidecar.memory("VmHWM") - idle < 2 * (2 * elements) + (56 << 20)


def test_a_terminal_gets_a_progress_bar(serve, tmp_path):
    sidecar = serve("--chunk-size", "64")  # So that it takes long.
    save_file({"w": masters(300_000)}, tmp_path / "in.safetensors")
    words = ["push", tmp_path / "in.safetensors", "--step", "0", "--address", sidecar.address]
    reader, terminal = pty.openpty()
    with subprocess.Popen([EXECUTABLE, *words], stderr=terminal, stdout=subprocess.PIPE) as push:
        os.close(terminal)
        assert b"pushing [" in os.read(reader, 4096)
        assert push.stdout.read().startswith(b"committed version 1")
    os.close(reader)
    assert run(*words).stderr == ""


def test_equal_copies_are_tied_only_among_embeddings_and_heads(sidecar, tmp_path):
    names = ["shared.weight", "encoder.embed_tokens.weight", "lm_head.weight", "mlp.weight"]
    save_file({name: masters(50, 8) for name in names}, tmp_path / "model.safetensors")
    for tied, tensors in [("true", 2), ("false", 4)]:
        (tmp_path / "config.json").write_text(f'{{"tie_word_embeddings": {tied}, "x": Infinity}}')
        assert sidecar.json("push", tmp_path, "--step", 0, "--run", tied)["tensors"] == tensors


def test_files_beside_model_safetensors_are_left_out_with_a_warning(tmp_path):
    save_file({"w": masters(4)}, tmp_path / "model.safetensors")
    save_file({"momentum": masters(4)}, tmp_path / "optimizer.safetensors")
    result = run("round", tmp_path, tmp_path / "out.safetensors", "--step", 0)
    assert "and not optimizer.safetensors" in result.stderr
    assert list(load_file(tmp_path / "out.safetensors")) == ["w"]


def test_a_private_output_stays_private(checkpoint, tmp_path):
    (tmp_path / "out").mkdir(0o700)
    (tmp_path / "out.safetensors").touch(0o600)
    for name, mode in [("out", 0o700), ("out.safetensors", 0o600)]:
        succeeds("round", checkpoint, tmp_path / name, "--step", 0)
        assert (tmp_path / name).stat().st_mode & 0o777 == mode
