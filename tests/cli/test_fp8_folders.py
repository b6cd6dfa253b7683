"""Block-fp8 folders, as the output and the input of the commands."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.sidecar import fails, succeeds
from support.training import assert_same

UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
EMBED, BIAS = "model.embed_tokens.weight", "model.layers.0.mlp.gate.e_score_correction_bias"
CONFIG = '{"dtype": "bfloat16", "limit": [0.0, Infinity], "note": "NaN", "architectures": []}'


def folder_of(path, tensors, config=CONFIG):
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(config)
    return path


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def values_of(tensors, name, block=128):
    scales = tensors[f"{name}_scale_inv"].float()
    wide = scales.repeat_interleave(block, 0).repeat_interleave(block, 1)
    return tensors[name].float() * wide[: len(tensors[name]), : tensors[name].shape[1]]


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    shapes = {UP: (200, 256), DOWN: (256, 128), EMBED: (20, 128)}
    narrow = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    return narrow | {BIAS: torch.randn(4)}


@pytest.fixture
def theirs(tensors, tmp_path):
    """As others write it: any scale for each block, and a layer that is left out."""
    scales = 1e-4 * (1 + torch.rand(4, 4))
    codes = (100 * torch.randn(200, 256)).clamp(-448, 448).to(torch.float8_e4m3fn)
    quantization = {"quant_method": "fp8", "weight_block_size": [64, 64]}
    config = json.dumps({"quantization_config": quantization, "dtype": "bfloat16"})
    return folder_of(tmp_path / "theirs", tensors | {UP: codes, f"{UP}_scale_inv": scales}, config)


def test_a_bf16_folder_becomes_the_usual_fp8_folder_by_round_and_by_push(
    sidecar, tensors, tmp_path
):
    source, flags = folder_of(tmp_path / "bf16", tensors), ["--format", "fp8", "--step", 0]
    succeeds("round", source, out := tmp_path / "rounded", *flags, "--mode", "nearest")
    assert "nearest in fp8" in sidecar.cli("push", source, *flags, "--mode", "nearest")
    sidecar.cli("pull", pulled := tmp_path / "pulled")
    for file in out.iterdir():
        assert file.read_bytes() == (pulled / file.name).read_bytes(), file.name

    expected = dict(tensors)
    for name, blocks in {UP: (2, 2), DOWN: (2, 1)}.items():
        scale = 2.0 ** (tensors[name].float().abs().max() / 224).log2().ceil()
        expected[name] = (tensors[name].float() / scale).to(torch.float8_e4m3fn)
        expected[f"{name}_scale_inv"] = torch.full(blocks, scale)
    assert_same(weights_in(out), expected)
    assert config_in(out) == json.loads(CONFIG) | {
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
            "modules_to_not_convert": ["model.embed_tokens"],
        }
    }

    # The run has masters, so a folder of its own is widened with no flag.
    before = sidecar.json("versions")[-1]
    after = sidecar.json("push", pulled, "--step", 1)
    assert (after["version"], after["format"], after["digest"]) == (2, "fp8", before["digest"])


def test_anothers_fp8_folder_passes_as_it_is_or_is_read_with_its_scales(theirs, tmp_path):
    def rounded(name, *flags):
        succeeds("round", theirs, tmp_path / name, "--step", 0, "--mode", "nearest", *flags)
        return weights_in(tmp_path / name), config_in(tmp_path / name)

    given = weights_in(theirs)
    values = values_of(given, UP, 64)
    kept, config = rounded("kept")
    assert_same(kept, given)
    assert config == config_in(theirs)

    wide, config = rounded("wide", "--format", "bf16")
    assert_same(
        wide, {n: t for n, t in given.items() if "scale" not in n} | {UP: values.bfloat16()}
    )
    assert config == {"dtype": "bfloat16"}

    again, config = rounded("again", "--format", "fp8")
    scale = again[f"{UP}_scale_inv"].unique()
    assert_same(
        again,
        given
        | {UP: (values / scale).to(torch.float8_e4m3fn), f"{UP}_scale_inv": scale.repeat(2, 2)},
    )
    left_out = config["quantization_config"]["modules_to_not_convert"]
    assert left_out == ["model.embed_tokens", DOWN.removesuffix(".weight")]


def test_the_config_or_the_user_chooses_the_tensors(tensors, tmp_path):
    config = {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["mlp.up_proj"]}}
    masters = {name: tensor.float() for name, tensor in tensors.items()}
    source = folder_of(tmp_path / "masters", masters, json.dumps(config))
    for flags, chosen in [((), DOWN), (("--quantize", "*.up_proj.*"), UP)]:
        succeeds("round", source, tmp_path / "out", "--step", 0, "--format", "fp8", *flags)
        assert [n for n, t in weights_in(tmp_path / "out").items() if t.itemsize == 1] == [chosen]


def test_bad_input_is_refused_by_name(theirs, tmp_path):
    words = "round", theirs, tmp_path / "out", "--step", 0
    assert "mode fp16 has no meaning" in fails(*words, "--format", "fp8", "--mode", "fp16")
    assert "quantize applies only to format fp8" in fails(*words, "--quantize", "*")
    (theirs / "config.json").write_text("{}")
    assert "not one scale for each block of 128 by 128" in fails(*words, "--format", "bf16")
    (theirs / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    assert "it is quantized by 'awq'" in fails(*words, "--format", "fp8")
    (theirs / "config.json").write_text("{}")
    save_file({n: t for n, t in weights_in(theirs).items() if "scale" not in n}, theirs / "new")
    (theirs / "new").replace(theirs / "model.safetensors")
    for served in ("bf16", "fp8"):
        assert f"is float8_e4m3fn with no '{UP}_scale_inv'" in fails(*words, "--format", served)
    assert not (tmp_path / "out").exists()


def test_doctor_says_what_an_fp8_engine_would_lose(tensors, theirs, tmp_path):
    def forecast(folder, *flags):
        return succeeds("doctor", folder, "--lr", "1e-4", *flags)

    source = folder_of(tmp_path / "bf16", tensors)
    succeeds(
        "round",
        source,
        ours := tmp_path / "ours",
        "--format",
        "fp8",
        "--step",
        0,
        "--mode",
        "nearest",
    )
    served = weights_in(ours)
    moved = total = 0
    for name in (UP, DOWN):
        values, scale = served[name].float().abs(), served[f"{name}_scale_inv"][0, 0]
        moved += ((values - 1e-4 / scale).to(torch.float8_e4m3fn).float() != values).sum().item()
        total += values.numel()
    for folder, on_grid in [(source, False), (ours, True)]:
        found = json.loads(forecast(folder, "--json"))
        assert (found["fp8"]["weights"], found["fp8"]["on_grid"]) == (total, on_grid)
        assert found["fp8"]["stuck"] == pytest.approx(1 - moved / total, abs=1e-3)
        assert found["model"]["stuck"] < 0.2 < 0.8 < found["fp8"]["stuck"]
        assert found["left_out"] == []
    assert "These weights lie on the fp8 grid" in forecast(theirs)
    assert json.loads(forecast(theirs, "--json"))["fp8"]["weights"] == 200 * 256
    assert json.loads(succeeds("doctor", ours, ours, "--json"))["model"]["master_moved"] == 0
