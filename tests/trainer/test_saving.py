"""`save_pretrained`, the files that come along, and models that cast their own inputs."""

import json
import os
import signal

import pytest
import torch

import unstick
from support import training
from support.job import run_job
from support.sidecar import eventually, is_running, run


def attached(folder, address, family="mixtral", **options):
    from support import families

    if not (folder / "start").exists():
        families.save(family, folder / "start")
    model = families.class_of(family).from_pretrained(folder / "start")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    return model, optimizer, unstick.attach(model, optimizer, address=address, **options)


def save_in_an_outage(folder, address, pid):
    from support import families

    training.on_first_rank(lambda: families.save("mixtral", folder / "start"))
    model, optimizer, bridge = attached(folder, address)
    families.train(model, optimizer, "mixtral")
    with pytest.raises(unstick.RefusedError, match="which Unstick did not write"):
        bridge.save_pretrained(folder / "start")
    bridge.save_pretrained(folder / "before")
    training.on_first_rank(lambda: os.kill(pid, signal.SIGTERM))
    eventually(lambda: not is_running(pid))
    with pytest.warns(unstick.UnstickWarning, match="was not published"):
        bridge.save_pretrained(folder / "after")


def test_it_is_the_same_with_the_sidecars_away(sidecar, tmp_path):
    run_job(2, save_in_an_outage, tmp_path, sidecar.address, sidecar.process.pid)
    before, after = (
        {f.name: f.read_bytes() for f in (tmp_path / n).iterdir()} for n in ("before", "after")
    )
    assert before == after
    assert json.loads(after["config.json"])["dtype"] == "bfloat16"


def bring_files(folder, address):
    import transformers

    from support import families

    templates = families.save("llama", folder / "start") / "additional_chat_templates"
    templates.mkdir()
    (templates / "tools.jinja").write_text("{{ tools }}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "start")
    tokenizer.add_tokens("<new>")
    for name, files in {"default": None, "tokenizer": tokenizer, "given": {"a.txt": b"a"}}.items():
        with attached(folder, address, "llama", files=files, run=name)[2] as bridge:
            bridge.publish()
        for _ in range(2):  # An earlier output is replaced, with its subfolder.
            run("pull", folder / name, "--address", address, "--run", name, check=True)

    # One that was built from a config brings that, and leaves the run its tokenizer.
    model = families.build("llama")
    with unstick.attach(
        model, torch.optim.SGD(model.parameters()), address=address, run="tokenizer"
    ) as bridge:
        bridge.save_pretrained(folder / "built")


def test_the_config_and_the_tokenizer_come_along(sidecar, tmp_path):
    run_job(None, bring_files, tmp_path, sidecar.address)
    assert (tmp_path / "default/additional_chat_templates/tools.jinja").read_text() == "{{ tools }}"
    added = [
        "<new>" in (tmp_path / n / "tokenizer.json").read_text()
        for n in ("default", "tokenizer", "built")
    ]
    assert added == [False, True, True]
    assert {f.name for f in (tmp_path / "given").iterdir()} == {
        "a.txt",
        "model.safetensors",
        "unstick.json",
    }


def interleaved(folder, address):
    from transformers.core_model_loading import Interleave, WeightConverter

    from support import families

    model = families.build("llama")
    model._weight_conversions = [
        WeightConverter("mlp.old.weight", "mlp.up_proj.weight", [Interleave()])
    ]
    with pytest.warns(unstick.UnstickWarning, match="cannot be followed: it interleaves"):
        bridge = unstick.attach(model, torch.optim.SGD(model.parameters()), address=address)
    assert bridge.publish() == 1
    with pytest.raises(unstick.RefusedError, match="layout="):
        bridge.save_pretrained(folder)


def test_a_conversion_that_cannot_be_followed_is_said(sidecar, tmp_path):
    run_job(None, interleaved, tmp_path, sidecar.address)


def mistakes(folder, address):
    from support import families

    (families.save("llama", folder / "start") / "notes.txt").symlink_to("gone")
    with pytest.warns(unstick.UnstickWarning, match=r"notes.txt \(No such file"):
        model, _, bridge = attached(folder, address, "llama")
    with pytest.raises(unstick.RefusedError, match="part_size, such as"):
        bridge.save_pretrained(folder / "out", part_size="big")
    model.resize_token_embeddings(300)
    with pytest.raises(unstick.RefusedError, match="resize a model before"):
        bridge.save_pretrained(folder / "out")

    square = families.build(
        "qwen3-vl-moe",
        text_config=families.FAMILIES["qwen3-vl-moe"][1]["text_config"]
        | {"moe_intermediate_size": 64},
    )
    with pytest.warns(unstick.UnstickWarning, match="gate_up_proj are square"):
        unstick.attach(square, torch.optim.SGD(square.parameters()), address=address, run="square")


def test_mistakes_are_named(sidecar, tmp_path):
    run_job(None, mistakes, tmp_path, sidecar.address)


def save_with_a_record(folder, address):
    from support import families

    model, optimizer, bridge = attached(folder, address)
    families.train(model, optimizer, "mixtral")
    model.save_pretrained(folder / "masters")
    bridge.record_rounding(folder / "masters")


def test_doctor_compares_recorded_masters_with_their_start(sidecar, tmp_path):
    run_job(None, save_with_a_record, tmp_path, sidecar.address)
    run("doctor", tmp_path / "start", tmp_path / "masters", check=True)


class Scaled(torch.nn.Linear):
    def forward(self, x, angles, *, temperature):
        self.saw = x.dtype, angles.dtype, temperature.dtype
        return super().forward(x)


@pytest.mark.parametrize(
    ("kept", "saw"),
    [
        ([], "bfloat16 bfloat16"),
        (["angles"], "float32 bfloat16"),
        (["a*", "temperature"], "float32 float32"),
    ],
)
def test_inputs_can_stay_float32(sidecar, kept, saw):
    model, one = Scaled(1, 1), torch.ones(1)
    with unstick.attach(
        model, torch.optim.SGD(model.parameters()), address=sidecar.address, keep_inputs=kept
    ):
        model(one, one, temperature=one)
    assert model.saw == tuple(getattr(torch, name) for name in ["bfloat16", *saw.split()])
