"""Pulled folders, as transformers loads them."""

import json

import pytest
import torch
import transformers
from huggingface_hub import errors, snapshot_download

import unstick
from support import contract
from support.weights import same


def check_holds_the_served_bits(model, masters, *, seed, step):
    assert model.dtype == torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    for name, parameter in model.named_parameters():
        rows = slice(0, 64)
        expected = contract.stochastic(masters[name][rows].numpy(), name, seed=seed, tick=step)
        assert same(parameter.detach()[rows].view(torch.uint16).numpy(), expected), name


def round_trip(sidecar, model, tmp_path, shard_size):
    model.save_pretrained(tmp_path / "masters", max_shard_size=shard_size)
    assert (tmp_path / "masters/model.safetensors.index.json").exists()
    digest = sidecar.json("push", tmp_path / "masters", "--step", 7, "--seed", 3)["digest"]
    sidecar.cli("pull", tmp_path / "served")
    record = json.loads((tmp_path / "served/unstick.json").read_text())
    assert [record[key] for key in ("seed", "step", "mode", "digest")] == [
        3,
        7,
        "stochastic",
        digest,
    ]
    served, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "served", output_loading_info=True
    )
    assert not any(report.values()), report
    check_holds_the_served_bits(served, model.state_dict(), seed=3, step=7)
    return served


def test_a_small_model_and_then_its_state_dict(sidecar, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    served = round_trip(sidecar, model, tmp_path, "20KB")
    with (
        unstick.Publisher(sidecar.address) as trainer,
        unstick.Subscriber(sidecar.address) as engine,
    ):
        assert trainer.publish(model.state_dict(), 7) == 1, "the same bits as the checkpoint's"
        trainer.publish(model.state_dict(), 8)
        engine.load_into(served.state_dict())
    check_holds_the_served_bits(served, model.state_dict(), seed=3, step=8)


def test_smollm2_answers_from_a_pulled_folder(serve, tmp_path):
    try:
        source = snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            allow_patterns=["*.safetensors", "*.json", "*.txt"],
            ignore_patterns="*/*",
        )
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += 3e-6
    transformers.AutoTokenizer.from_pretrained(source).save_pretrained(tmp_path / "masters")

    served = round_trip(serve(), model, tmp_path, "200MB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "served")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(served.generate(**prompt, max_new_tokens=8)[0])
