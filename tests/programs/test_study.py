"""The study resumes, and its page shows what its raw results say. No figure is judged here."""

import json
import os
import subprocess
import sys

import pytest
import tokenizers
import transformers

from support.sidecar import EXECUTABLE, ROOT

RESULTS = ROOT / "bench/study/results"


def study(*words):
    command = [sys.executable, "-m", "bench.study", *map(str, words)]
    path = {"PATH": f"{EXECUTABLE.parent}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1"}
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env=os.environ | path)


@pytest.fixture
def model(tmp_path):
    folder, vocabulary = tmp_path / "model", {c: i for i, c in enumerate("0123456789+-=\n")}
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
    folder.mkdir()
    finished = json.loads((RESULTS / "stochastic-1.json").read_text())
    finished["plan"] |= {"model": str(model), "steps": 3}
    (folder / "stochastic-1.json").write_text(json.dumps(finished))
    (folder / "stochastic-2.partial").write_text('{"plan": {"mod')
    words = ["run", folder, "--model", model, "--arms", "stochastic", "--seeds", 1, 2]

    result = study(*words, "--steps", 3)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("1 of 2 runs")
    kept, redone = (json.loads(path.read_text()) for path in sorted(folder.iterdir()))
    assert kept == finished
    assert [one["step"] for one in redone["evaluations"]] == [0, 3]
    assert redone["evaluations"][-1]["served_moved"] > 0

    assert study(*words, "--steps", 3).stdout == f"2 of 2 runs are in {folder}.\n"
    refused = study(*words, "--steps", 4)
    assert refused.returncode == 1
    assert "is from another plan: it has steps = 3, not 4" in refused.stderr


def test_the_page_has_the_table_of_the_raw_results():
    result = study("report", RESULTS)
    assert result.returncode == 0, result.stderr
    assert f"\n\n{result.stdout}\n" in (ROOT / "docs/study.md").read_text()
