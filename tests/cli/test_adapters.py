"""PEFT's folders, read and written."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import unstick
from support import contract
from support.sidecar import run
from support.weights import same

WEIGHTS = "adapter_model.safetensors"


def base():
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    return transformers.LlamaForCausalLM(config)


def saved_adapter(folder, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(base(), config)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def check_peft_loads(folder, masters, drawn_as=lambda name: name):
    model = peft.PeftModel.from_pretrained(base(), folder)
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert loaded.keys() == masters.keys()
    for name, tensor in loaded.items():
        expected = contract.stochastic(masters[name].numpy(), drawn_as(name), seed=3, tick=7)
        assert torch.equal(tensor, tensor.bfloat16().float())
        assert same(tensor.bfloat16().view(torch.uint16).numpy(), expected), name


def test_an_adapter_goes_round_and_stays_in_one_part(sidecar, tmp_path):
    masters, rounded, pulled = (tmp_path / name for name in ("masters", "rounded", "pulled"))
    saved_adapter(masters, modules_to_save=["norm"])
    terms = "--step", 7, "--seed", 3
    assert not run("round", masters, rounded, *terms, "--part-size", 64, check=True).stderr
    sidecar.cli("push", masters, *terms)
    for _ in range(2):  # The second replaces the first.
        sidecar.cli("pull", pulled, "--part-size", 64)
    assert {file.name for file in pulled.iterdir()} == {
        WEIGHTS,
        "adapter_config.json",
        "unstick.json",
    }
    assert (pulled / WEIGHTS).read_bytes() == (rounded / WEIGHTS).read_bytes()
    check_peft_loads(pulled, load_file(masters / WEIGHTS))
    forecast = json.loads(run("doctor", masters, "--lr", 1e-6, "--json").stdout)
    assert forecast["model"]["weights"] == 2 * 2 * 32 + 32


@pytest.mark.filterwarnings("ignore:.*tie")
def test_peft_finds_each_name_of_a_tie(sidecar, tmp_path):
    model = saved_adapter(
        tmp_path / "in", modules_to_save=["embed_tokens"], ensure_weight_tying=True
    )
    masters = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    tie = sorted(name for name in masters if "lora" not in name)
    assert len(tie) == 2
    with unstick.Publisher(sidecar.address, seed=3, files=tmp_path / "in") as publisher:
        publisher.publish(masters, 7)
    pulled, again = tmp_path / "pulled", tmp_path / "again"
    sidecar.cli("pull", pulled)
    check_peft_loads(pulled, masters, lambda name: tie[-1] if name in tie else name)
    run("round", pulled, again, "--step", 7, "--seed", 3, check=True)
    assert (again / WEIGHTS).read_bytes() == (pulled / WEIGHTS).read_bytes()


def test_masters_are_rounded_beside_a_frozen_embedding(tmp_path):
    model = peft.get_peft_model(base().bfloat16(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "in", save_embedding_layers=True)
    assert len({one.dtype for one in load_file(tmp_path / "in" / WEIGHTS).values()}) == 2
    run("round", tmp_path / "in", tmp_path / "out", "--step", 1, check=True)
    assert {one.dtype for one in load_file(tmp_path / "out" / WEIGHTS).values()} == {torch.bfloat16}
