"""Checkpoints as people have them."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.sidecar import run, succeeds

OFF_GRID = 1 + torch.arange(1, 9) / 1000


def folder_of(path, **files):
    path.mkdir(exist_ok=True)
    for name, tensors in files.items():
        save_file({n: t.clone() for n, t in tensors.items()}, path / f"{name}.safetensors")
    return path


def outputs(sidecar, source, *flags):
    """The tensors, which `round` and `push` with `pull` agree on, and what `round` warned of."""
    rounded, pulled = source.with_name("rounded"), source.with_name("pulled")
    said = run("round", source, rounded, "--step", 1, *flags, check=True).stderr
    sidecar.cli("push", source, "--step", 1, "--afresh", *flags)
    sidecar.cli("pull", pulled)
    assert (rounded / "model.safetensors").read_bytes() == (
        pulled / "model.safetensors"
    ).read_bytes()
    return load_file(pulled / "model.safetensors"), said


@pytest.mark.parametrize("narrow", [torch.float8_e4m3fn, torch.bfloat16])
def test_fp32_beside_narrow_weights_is_kept_and_named(sidecar, tmp_path, narrow):
    tensors = {
        "a.weight": torch.ones(64, 64).to(narrow),
        "a.weight_scale_inv": OFF_GRID,
        "gate.bias": OFF_GRID,
    }
    source = folder_of(tmp_path / "in", model=tensors)
    served, said = outputs(sidecar, source)
    for name in ("a.weight_scale_inv", "gate.bias"):
        assert torch.equal(served[name], OFF_GRID)
        assert name in said
    served, _ = outputs(sidecar, source, "--masters")
    assert served["gate.bias"].dtype == torch.bfloat16
    sidecar.cli("push", source, "--step", 2)  # The run has settled it.
    assert (served["a.weight_scale_inv"].dtype == torch.float32) == (narrow != torch.bfloat16)


def test_scales_are_kept_beside_masters_and_beside_what_the_run_keeps(sidecar, tmp_path):
    tensors = {
        "a.weight": torch.ones(4).to(torch.int8),
        "a.scale": OFF_GRID,
        "norm.scale": OFF_GRID,
        "gate": OFF_GRID,
    }
    source = folder_of(tmp_path / "in", model=tensors)
    outputs(sidecar, source, "--keep", "gate")
    sidecar.cli("push", source, "--step", 2)
    sidecar.cli("pull", tmp_path / "again.safetensors")
    served = load_file(tmp_path / "again.safetensors")
    assert {name for name, one in served.items() if one.dtype == torch.float32} == {
        "a.scale",
        "gate",
    }


@pytest.mark.parametrize("chosen", ["x", "y"])
def test_the_index_decides_between_two_copies(sidecar, tmp_path, chosen):
    one, two = torch.ones(2), torch.full((2,), 2.0)
    source = folder_of(tmp_path / "in", x={"a": one, "w": one}, y={"b": one, "w": two})
    index = {"a": "x.safetensors", "b": "y.safetensors", "w": f"{chosen}.safetensors"}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    assert outputs(sidecar, source)[0]["w"][0] == {"x": 1, "y": 2}[chosen]


def test_a_module_inside_a_name_stays_and_changes_no_bit(sidecar, tmp_path):
    served, _ = outputs(
        sidecar, folder_of(tmp_path / "in", model={"module.ema.module._orig_mod.w": OFF_GRID})
    )
    plain, _ = outputs(sidecar, folder_of(tmp_path / "in", model={"ema.w": OFF_GRID}))
    assert list(served) == ["ema.module.w"]
    assert torch.equal(served["ema.module.w"], plain["ema.w"])


def test_the_subfolders_that_transformers_reads_come_along(sidecar, tmp_path):
    source = folder_of(tmp_path / "in", model={"w": OFF_GRID})
    wanted = {"additional_chat_templates/tools.jinja", "qformer_tokenizer/vocab.txt"}
    for name in (*wanted, "runs/log.txt"):
        (source / name).parent.mkdir()
        (source / name).write_text(name)
    outputs(sidecar, source)
    for out in (tmp_path / "rounded", tmp_path / "pulled"):
        assert {file.read_text() for file in out.glob("*/*")} == wanted
    (tmp_path / "pulled/qformer_tokenizer/mine.txt").touch()
    assert "mine.txt', which Unstick did not write" in sidecar.fails("pull", tmp_path / "pulled")


def test_parts_replace_one_file_and_are_read_again(tmp_path):
    source, out = folder_of(tmp_path / "in", model=dict.fromkeys("abc", OFF_GRID)), tmp_path / "out"
    succeeds("round", source, out, "--step", 1)
    whole = (out / "model.safetensors").read_bytes()
    succeeds("round", source, out, "--step", 1, "--part-size", 32)
    assert sorted(file.name for file in out.glob("*.safetensors")) == [
        f"model-0000{n}-of-00002.safetensors" for n in (1, 2)
    ]
    run("round", out, tmp_path / "joined", "--step", 1, check=True)
    assert (tmp_path / "joined/model.safetensors").read_bytes() == whole
