"""The study resumes, and its page shows what its raw results say. No figure is judged here."""

import json
import os
import subprocess
import sys

import pytest
import tokenizers
import torch
import transformers

from support.sidecar import EXECUTABLE, ROOT

RESULTS = ROOT / "bench/study/results"


def study(*words):
    command = [sys.executable, "-m", "bench.study", *map(str, words)]
    path = {"PATH": f"{EXECUTABLE.parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | path)


@pytest.fixture
def model(tmp_path):
    folder, vocabulary = (
        tmp_path / "model",
        {c: i for i, c in enumerate("0123456789+-=\n abcdefghijklmnopqrstuvwxyz")},
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges=[]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def test_it_redoes_only_the_unfinished_run_and_refuses_another_plan(model, tmp_path):
    folder = tmp_path / "results"
    (folder / "bf16").mkdir(parents=True)
    finished = json.loads((RESULTS / "bf16/stochastic-1.json").read_text())
    finished["plan"] |= {"model": str(model), "steps": 3}
    (folder / "bf16/stochastic-1.json").write_text(json.dumps(finished))
    (folder / "bf16/stochastic-2.partial").write_text('{"plan": {"mod')
    words = ["run", folder, "--model", model, "--arms", "stochastic", "--seeds", 1, 2]
    words += ["--experiments", "bf16"]

    result = study(*words, "--steps", 3)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("1 of 2 runs")
    kept, redone = (json.loads(path.read_text()) for path in sorted((folder / "bf16").iterdir()))
    assert kept == finished
    assert [one["step"] for one in redone["evaluations"]] == [0, 3]
    assert redone["evaluations"][-1]["served_moved"] > 0

    assert study(*words, "--steps", 3).stdout == f"2 of 2 runs are in {folder}.\n"
    refused = study(*words, "--steps", 4)
    assert refused.returncode == 1
    assert "is from another plan: it has steps = 3, not 4" in refused.stderr


def test_each_new_kind_of_arm_trains(model, tmp_path):
    words = ["run", tmp_path, "--model", model, "--steps", 2, "--seeds", 1]
    for experiments, arms in [
        (["fp8-from-fp8"], ["fp8-held"]),
        (["lora", "three-tokens"], ["nearest"]),
    ]:
        result = study(*words, "--experiments", *experiments, "--arms", *arms)
        assert result.returncode == 0, result.stderr
    assert study("report", tmp_path).stdout.count("| 1 |") == 3


def test_the_engines_own_quantization_is_pytorchs_cast_in_each_block(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.study.engine import quantize

    torch.manual_seed(0)
    weight = (torch.randn(200, 300) * torch.randn(200, 300).mul(3).exp()).bfloat16()
    expected = weight.clone()
    for block in (block for band in expected.split(128) for block in band.split(128, 1)):
        scale = (block.float().abs().max() / 448).log2().ceil().exp2()
        block.copy_((block.float() / scale).to(torch.float8_e4m3fn).float() * scale)
    quantize(weight)
    assert torch.equal(weight, expected)


def test_the_page_has_the_tables_of_the_raw_results():
    result = study("report", RESULTS)
    assert result.returncode == 0, result.stderr
    tables = [block for block in result.stdout.strip().split("\n\n") if block.startswith("|")]
    assert len(tables) == len(list(RESULTS.iterdir()))
    page = (ROOT / "docs/study.md").read_text()
    assert [table for table in tables if f"\n\n{table}\n\n" not in page] == []
