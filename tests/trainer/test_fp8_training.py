"""Training in the format fp8: the forward pass has the very values that engines hold."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import unstick
from support import families, language_model, toy, training, trl_trainers
from support.job import run_job
from support.sidecar import succeeds

QUANTIZE = ["*.up.weight", "*.down.weight", "*.experts"]
FLAGS = ("--format", "fp8", *(word for one in QUANTIZE for word in ("--quantize", one)))


def each_setup(address):
    for run, wrap in {"ddp": toy.ddp, "fsdp1": toy.fsdp1, "fsdp2": toy.fsdp2}.items():
        model = wrap(toy.Toy())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        options = {"run": run, "format": "fp8", "quantize": QUANTIZE, "publish_every": 2}
        with unstick.attach(model, optimizer, address=address, **options) as bridge:
            for step in (1, 2):  # The first is rounded here, and the second by the sidecar.
                training.train(model, optimizer, step)
                expected = training.rounded(training.gathered(model), step, *FLAGS)
                training.assert_computes_with(model, training.values_of(expected))
            assert bridge.forward_version.step == 2
            training.assert_same(training.served(address, run), expected)
            stream = bridge.whole_tensors("engine", torch.device("cpu"))
            training.assert_same({n: t for e, t in stream for n in e.names}, expected)


def test_each_setup_computes_with_the_served_values(sidecar):
    run_job(2, each_setup, sidecar.address)


def layers(scale=1):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 4))
    with torch.no_grad():
        model[1].weight *= scale
    return model


def exponents_of(bridge):
    return {entry.name: entry.exponent for entry in bridge.entries if entry.exponent is not None}


def test_the_exponents_are_those_of_the_first_step_or_of_the_record(sidecar, tmp_path):
    def attached(model, **options):
        return unstick.attach(model, training.adam(model), address=sidecar.address, **options)

    with attached(model := layers(), format="fp8") as bridge:
        model.load_state_dict(layers(16).state_dict())  # After attach, as a resume may be.
        bridge.publish()
        assert exponents_of(bridge) == {"1.weight": -5, "1.weight_scale_inv": -5}
        bridge.record_rounding(tmp_path)
    with attached(layers()) as bridge:
        assert (bridge.format, bridge.publish().format) == ("fp8", "fp8")
        assert exponents_of(bridge)["1.weight"] == -5
    with attached(layers(), run="resumed", format="fp8") as bridge:
        bridge.follow_record(tmp_path)
        bridge.publish()
        assert training.served(sidecar.address, "resumed")["1.weight_scale_inv"] == 2**-5
    with attached(layers(), run="other", format="fp8") as bridge:
        bridge.publish()
    with (
        attached(layers(), run="other") as bridge,
        pytest.raises(unstick.RefusedError, match=r"other exponents .* 1.weight is -5, not -9"),
    ):
        bridge.follow_record(tmp_path)

    with attached(layers(), run="other", format="fp8", afresh=True) as bridge:
        bridge.follow_record(tmp_path)
        assert exponents_of(bridge)["1.weight"] == -9
        with pytest.raises(unstick.RefusedError, match="cannot read the record"):
            bridge.follow_record(tmp_path / "nowhere")
    with (
        attached(layers(), run="wide") as bridge,
        pytest.warns(unstick.UnstickWarning, match="another format"),
    ):
        bridge.follow_record(tmp_path)
    with attached(layers(), run="given", format="fp8", exponents={"0.weight": -2}) as bridge:
        bridge.publish()
        assert {n: e for n, e in exponents_of(bridge).items() if "scale" not in n} == {
            "0.weight": -2,
            "1.weight": -9,
        }

    for problem, options in [
        ("that of 1.weight is -4, not -5", {"exponents": {"1.weight": -4}}),
        ("mode fp16 has no meaning", {"mode": "fp16"}),
        ("apply only to format", {"format": "bf16", "quantize": ["*"]}),
        ("differ on serving 0.weight in fp8", {"quantize": ["*"]}),
        ("no tensor would be served in fp8", {"run": "new", "format": "fp8", "keep": ["1.*"]}),
    ]:
        with pytest.raises(unstick.RefusedError, match=problem):
            attached(layers(), **options)


def served_folder(family, folder, address):
    import transformers

    start = families.save(
        family, folder / "start", torch.bfloat16, **families.FOR_FP8.get(family, {})
    )
    model = families.class_of(family).from_pretrained(start, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    with unstick.attach(model, optimizer, address=address, format="fp8") as bridge:
        families.train(model, optimizer, family)
        succeeds("pull", folder / "pulled", "--address", address)
        bridge.save_pretrained(folder / "saved")
        model.save_pretrained(folder / "masters")
        bridge.record_rounding(folder / "masters")
        succeeds("round", folder / "masters", folder / "rounded")
        with torch.no_grad():
            logits = model(**families.inputs(family)).logits
    for other in ("saved", "rounded"):
        assert (folder / other / "model.safetensors").read_bytes() == (
            folder / "pulled/model.safetensors"
        ).read_bytes()
    engine = transformers.AutoModelForCausalLM.from_pretrained(folder / "pulled")
    with torch.no_grad():
        assert torch.equal(engine(**families.inputs(family)).logits, logits)

    # A trainer that starts from that folder begins with its values.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "pulled", dtype=torch.float32
    )
    with (
        unstick.attach(model, training.adam(model), address=address, run="again", format="fp8"),
        torch.no_grad(),
    ):
        assert torch.equal(model(**families.inputs(family)).logits, logits)


@pytest.mark.parametrize("family", ["llama", "qwen3-moe", "gpt-oss"])
def test_transformers_computes_the_trainers_logits_from_the_folder(family, sidecar, tmp_path):
    run_job(None, served_folder, family, tmp_path, sidecar.address)


def same_patterns(folder, address):
    start = families.save("qwen3-moe", folder / "start", **families.FOR_FP8["qwen3-moe"])
    model = families.class_of("qwen3-moe").from_pretrained(start)
    options, pattern = {"address": address, "format": "fp8"}, "!*.down_proj.weight"
    with pytest.raises(unstick.RefusedError, match="so fp8 is for both or for neither"):
        unstick.attach(model, training.adam(model), **options, quantize=["!*.experts.0.*"])
    with unstick.attach(model, training.adam(model), **options, quantize=[pattern]) as bridge:
        bridge.save_pretrained(folder / "saved")
    succeeds(
        "round", start, folder / "rounded", "--step", 0, "--format", "fp8", "--quantize", pattern
    )
    saved, rounded = (load_file(folder / one / "model.safetensors") for one in ("saved", "rounded"))
    assert {n: t.dtype for n, t in saved.items()} == {n: t.dtype for n, t in rounded.items()}


def test_patterns_mean_the_same_for_fused_experts_as_for_their_checkpoint(sidecar, tmp_path):
    run_job(None, same_patterns, tmp_path, sidecar.address)


def test_an_outage_changes_no_bit(sidecar):
    model = layers()
    optimizer = training.adam(model)
    with unstick.attach(model, optimizer, address=sidecar.address, format="fp8") as bridge:
        bridge.publish()
        served, output = training.served(sidecar.address), model(torch.arange(5))
        sidecar.stop()
        with pytest.warns(unstick.UnstickWarning, match="was not published"):
            stream = bridge.whole_tensors("engine", torch.device("cpu"))
        training.assert_same({entry.name: tensor for entry, tensor in stream}, served)
        assert torch.equal(model(torch.arange(5)), output)


def resumed_trainer(folder, address):
    import peft

    import unstick.integrations.transformers

    warnings.filterwarnings("ignore", ".*no multiple of 128")

    def train(run, **options):
        trainer = trl_trainers.other(
            "Trainer", model, folder / run, save_strategy="steps", save_steps=2
        )
        serving = unstick.integrations.transformers.attach(
            trainer, address=address, run=run, format="fp8"
        )
        trainer.train(**options)
        return exponents_of(serving.bridge)

    model = language_model.generate(folder / "model")
    first = train("first")
    path = folder / "first/checkpoint-2/unstick-rounding.json"
    record = json.loads(path.read_text())
    assert record["exponents"].items() < first.items()
    record["exponents"] = {name: e + 2 for name, e in record["exponents"].items()}
    path.write_text(json.dumps(record))
    assert train("second", resume_from_checkpoint=path.parent) == {
        n: e + 2 for n, e in first.items()
    }

    adapted = peft.get_peft_model(
        layers(), peft.LoraConfig(target_modules=["1"], init_lora_weights=False)
    )
    options = {"address": address, "run": "lora", "format": "fp8"}
    with pytest.raises(unstick.RefusedError, match="engines take no adapter in fp8"):
        unstick.attach(adapted, training.adam(adapted), **options)
    with unstick.attach(adapted, training.adam(adapted), **options, lora="merged") as bridge:
        bridge.publish()
        engine = layers().bfloat16()
        engine.load_state_dict(training.values_of(training.served(address, "lora")))
        assert torch.equal(adapted(torch.arange(5)), engine(torch.arange(5)))


def test_a_trainer_resumes_with_the_records_exponents_and_lora_is_merged(sidecar, tmp_path):
    run_job(None, resumed_trainer, tmp_path, sidecar.address)
