"""PEFT's LoRA in both forms, against `unstick round` and PEFT's own loading and merging."""

import copy
import json
import os
import sys
from fractions import Fraction

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecision, fully_shard

import unstick
from support import toy, training
from support.job import run_job
from support.sidecar import ROOT
from unstick.layout import Box
from unstick.trainer.lora.merge import Update
from unstick.trainer.pieces import without_wrappers

PREFIX = "base_model.model."
TOKENS = torch.arange(18).view(2, 9) * 7 % 41


def llama(dtype=torch.float32, **settings):
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=41,
        hidden_size=12,
        intermediate_size=19,
        num_hidden_layers=2,
        num_attention_heads=2,
        **{"tie_word_embeddings": False} | settings,
    )
    model = transformers.LlamaForCausalLM(config)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16().to(dtype)
    return model


def adapted(base, **settings):
    import peft

    usual = {
        "r": 3,
        "lora_alpha": 5,
        "target_modules": ["q_proj", "down_proj"],
        "init_lora_weights": False,
    }
    torch.manual_seed(1)
    return peft.get_peft_model(base, peft.LoraConfig(**usual | settings))


def adam(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)


def fsdp1(model):
    from peft.utils.other import fsdp_auto_wrap_policy

    policy = MixedPrecision(torch.bfloat16, torch.float32, cast_forward_inputs=True)
    units = fsdp_auto_wrap_policy(model)
    return toy.fsdp1(model, auto_wrap_policy=units, mixed_precision=policy, use_orig_params=True)


def fsdp2(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for layer in (*model.get_base_model().model.layers, model):
        fully_shard(layer, mesh=mesh, mp_policy=toy.BF16)
    return model


WRAPS = {"plain": toy.plain, "ddp": toy.ddp, "fsdp1": fsdp1, "fsdp2": fsdp2}


def gathered(model):
    return {without_wrappers(n): toy.whole(value) for n, value in model.state_dict().items()}


def saved_adapter(masters):
    return {
        name.replace(".modules_to_save.default", "").replace(".default", ""): tensor
        for name, tensor in masters.items()
        if ".default" in name
    }


def base_of(masters):
    return {
        name.removeprefix(PREFIX).replace(".base_layer", "").replace(".original_module", ""): tensor
        for name, tensor in masters.items()
        if ".default" not in name
    }


def merged_masters(masters):
    merged = base_of(masters)
    for name, tensor in saved_adapter(masters).items():
        path, _, factor = name.removeprefix(PREFIX).partition(".lora_")
        if factor.startswith(("A", "embedding_A")):
            b = saved_adapter(masters)[name.replace("_A", "_B")]
            update = Update(*((b, tensor) if factor[0] == "A" else (tensor.T, b.T)), 5 / 3)
            base, out = merged[f"{path}.weight"], torch.empty(merged[f"{path}.weight"].shape)
            update.add(base, Box.whole(base.shape), out)
            merged[f"{path}.weight"] = out
        elif not factor:
            merged[path] = tensor
    return merged


def engine(form, served, settings):
    """A bf16 model of the served weights."""
    import peft

    if form == "merged":
        model = llama(torch.bfloat16)
        model.load_state_dict(served)
        return model
    model = adapted(llama(torch.bfloat16), **settings)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    assert not peft.set_peft_model_state_dict(model, served).unexpected_keys
    return model


def train(address, folder, form, wrap, dtype, settings, resume=False):
    inner = adapted(llama(getattr(torch, dtype)), **settings)
    model = WRAPS[wrap](inner)
    optimizer = adam(model)
    bridge = unstick.attach(model, optimizer, address=address, lora=form)
    if resume:
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    first, digests = base_of(gathered(model)), []
    for step in range(2 if resume else 0, 3):
        masters = gathered(model)
        if step == 2 and not resume:
            dcp.save(
                dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
            )
        output = model(TOKENS, labels=TOKENS)
        # As DPO has it: the reference comes between the policy's forward and backward passes.
        with torch.no_grad(), inner.disable_adapter():
            assert torch.equal(model(TOKENS).logits, llama(torch.bfloat16)(TOKENS).logits)
        output.loss.backward()

        source = merged_masters(masters) if form == "merged" else saved_adapter(masters)
        served = training.served(address)
        training.assert_same(served, training.rounded(source, step, ties=(), keep=()))
        assert torch.equal(output.logits, engine(form, served, settings)(TOKENS).logits)
        if wrap != "fsdp1":
            assert_gradients_are_pefts(inner, masters, settings)
        digests.append(bridge.forward_version.digest)
        training.barrier()
        optimizer.step()
        optimizer.zero_grad()
    training.assert_same(base_of(gathered(model)), first)
    assert len(set(digests)) == len(digests)
    return digests[-1]


def assert_gradients_are_pefts(model, masters, settings):
    plain = adapted(llama(), **settings)
    plain.load_state_dict(masters)
    plain(TOKENS, labels=TOKENS).loss.backward()
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert (toy.whole(ours.grad) - theirs.grad).norm() < 0.1 * theirs.grad.norm(), name


EVERYTHING = {
    "target_modules": ["q_proj", "down_proj", "embed_tokens"],
    "modules_to_save": ["lm_head"],
}
CASES = {
    "one process, then FSDP2": ((None, "plain"), (3, "fsdp2"), "float32", EVERYTHING),
    "FSDP2, then DDP, on a bf16 base": ((2, "fsdp2"), (2, "ddp"), "bfloat16", {}),
    "FSDP1, then one process": ((2, "fsdp1"), (None, "plain"), "float32", {}),
}


@pytest.mark.parametrize("form", ["adapter", "merged"])
@pytest.mark.parametrize("case", CASES)
def test_forward_computes_with_the_served_bits_also_after_a_resume(case, form, sidecar, tmp_path):
    (ranks, wrap), (later_ranks, later_wrap), *rest = CASES[case]
    job = (train, sidecar.address, tmp_path / "saved", form)
    (digest,) = set(run_job(ranks, *job, wrap, *rest))
    assert set(run_job(later_ranks, *job, later_wrap, *rest, resume=True)) == {digest}


def test_the_merge_is_exact_before_its_last_rounding_so_any_part_gives_the_same_bits():
    torch.manual_seed(2)
    for rank in (1, 16, 300):
        left, right = (
            torch.randn(shape) * 2.0 ** torch.randint(-20, 0, shape)
            for shape in [(9, rank), (rank, 7)]
        )
        left[3] = 0
        base, whole, part = torch.randn(9, 7) / 50, torch.empty(9, 7), torch.empty(2, 3)
        Update(left, right, 0.7).add(base, Box.whole(base.shape), whole)
        order = torch.randperm(rank)
        Update(left[:, order], right[order], 0.7).add(base[4:6, 1:4], Box((4, 1), (2, 3)), part)
        assert torch.equal(part, whole[4:6, 1:4])
        assert torch.equal(whole[3], base[3])
        products = (
            Fraction(a) * Fraction(b)
            for a, b in zip(left[0].tolist(), right[:, 0].tolist(), strict=True)
        )
        assert whole[0, 0].item() == pytest.approx(
            base[0, 0].item() + 0.7 * float(sum(products)), abs=1e-6
        )


def small_updates(address):
    base = llama(torch.bfloat16)
    model = adapted(copy.deepcopy(base), init_lora_weights=True, target_modules="all-linear")
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-6)
    with unstick.attach(model, optimizer, address=address, lora="merged") as bridge:
        for _ in range(10):
            model(TOKENS, labels=TOKENS).loss.backward()
            optimizer.step()
        twin = copy.deepcopy(model)
        twin.base_model.model.model.layers[0].mlp.up_proj.lora_B.default.weight.data += 1
        assert not torch.allclose(twin(TOKENS).logits, model(TOKENS).logits, atol=0.01)
        return bridge.stats()


def test_a_merge_keeps_updates_that_the_usual_one_loses(sidecar):
    figures = run_job(None, small_updates, sidecar.address)[0]
    assert figures["model/update_delivered_nearest"] < 0.3
    assert abs(figures["model/update_delivered"] - 1) < 4 * figures["model/update_delivered_stderr"]


def mixture():
    import transformers

    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=41,
        hidden_size=12,
        intermediate_size=10,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
        tie_word_embeddings=True,
    )
    return transformers.MixtralForCausalLM(config)


def describe_base(address, folder, wrap):
    training.on_first_rank(lambda: mixture().bfloat16().save_pretrained(folder))
    model = WRAPS[wrap](adapted(mixture(), target_modules=["q_proj"]))
    with unstick.attach(model, adam(model), address=address) as bridge:
        bridge.publish()


@pytest.mark.parametrize("wrap", ["fsdp1", "fsdp2"])
def test_the_run_has_the_digests_of_the_bases_checkpoint(wrap, sidecar, tmp_path):
    run_job(3, describe_base, sidecar.address, tmp_path, wrap)
    with unstick.Client(sidecar.address) as client:
        files = {one.name: one.content for one in client._definition(with_files=True).files}
    assert "config.json" not in files
    assert json.loads(files["adapter_config.json"])["r"] == 3
    assert json.loads(files["unstick_base.json"])["tensors"] == {
        name: {"shape": list(t.shape), "dtype": "bfloat16", "digest": f"{unstick.digest(t):032x}"}
        for name, t in safetensors.torch.load_file(tmp_path / "model.safetensors").items()
    }


def on_quantized_base(address):
    sys.path.append(str(ROOT / "build/torchao"))
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    def build():
        model = adapted(llama(torch.bfloat16))
        quantize_(
            model,
            Int8WeightOnlyConfig(),
            lambda m, name: isinstance(m, torch.nn.Linear) and "lora_" not in name,
        )
        return model

    model, served_model = build(), build()
    optimizer = adam(model)
    with pytest.raises(unstick.RefusedError, match=r"q_proj is quantized.*adapter"):
        unstick.attach(model, optimizer, address=address, lora="merged")
    with unstick.attach(model, optimizer, address=address):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        served = training.served(address)
        for name, parameter in served_model.named_parameters():
            if ".default" in name:
                parameter.data = served[name.replace(".default", "")]
        assert torch.equal(model(TOKENS).logits, served_model(TOKENS).logits)


@pytest.mark.skipif(
    not os.path.isdir(ROOT / "build/torchao"), reason="`make test` installs torchao"
)
def test_an_adapter_on_a_quantized_base(sidecar):
    run_job(None, on_quantized_base, sidecar.address)
    with unstick.Client(sidecar.address) as client:
        files = {one.name: one.content for one in client._definition(with_files=True).files}
    base = json.loads(files["unstick_base.json"])
    assert base["quantized"]
    assert {name.split(".")[-2][-4:] for name in base["tensors"]} == {"kens", "norm"}


def refusals(address, folder):
    import peft

    def refused(message, model, **options):
        with pytest.raises(unstick.RefusedError, match=message):
            unstick.attach(model, adam(model), address=address, **options)

    refused("has no LoRA", llama(), lora="merged")
    refused("lora must be one of", adapted(llama()), lora="both")
    refused("is no peft.PeftModel", adapted(llama()).get_base_model())
    refused("DoraLinearVariant", adapted(llama(), use_dora=True))
    refused("bias='all'", adapted(llama(), bias="all"))
    refused("only LoRA is served, not IA3Config", peft.get_peft_model(llama(), peft.IA3Config()))
    refused("adapts the parameter", adapted(mixture(), target_parameters=["experts.down_proj"]))
    for settings in ({"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}):
        tied = adapted(llama(tie_word_embeddings=True), **settings)
        refused("are tied, but the adapter", tied, lora="merged")
    refused("cannot take the merge", adapted(llama()), lora="merged", keep=["*q_proj.weight"])
    llama().save_pretrained(folder)
    resized = type(llama()).from_pretrained(folder)
    resized.resize_token_embeddings(48, mean_resizing=False)
    refused("the embeddings were resized", adapted(resized))

    model = adapted(llama())
    model.add_adapter("other", model.peft_config["default"])
    with unstick.attach(model, adam(model), address=address, run="two", lora="merged"):
        with torch.no_grad(), pytest.raises(unstick.RefusedError, match="adapter_names"):
            model.eval()(TOKENS, adapter_names=["__base__"] * 2)
        model.set_adapter("other")
        with pytest.raises(unstick.RefusedError, match="would train 'other'"):
            model(TOKENS)

    for alpha in (4, 8):
        model = adapted(llama(), lora_alpha=alpha)
        with unstick.attach(
            model, adam(model), address=address, run="scaled", step=lambda a=alpha: a
        ) as bridge:
            version = bridge.publish()
        with unstick.Client(address, run="scaled") as client:
            client.pin(version)
    with (
        unstick.Client(address, run="scaled") as client,
        pytest.raises(unstick.RefusedError, match=r"another adapter_config\.json"),
    ):
        client.rollback(1)

    model = adapted(llama())
    norm = model.get_base_model().model.norm.requires_grad_()
    refused("model.norm.weight: trained, but no part of the adapter", model)

    norm.requires_grad_(False)
    with unstick.attach(model, adam(model), address=address) as bridge:
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        bridge.publish()
        norm.weight.data[3] += 1
        with pytest.raises(unstick.RefusedError, match=r"base has changed.*model.norm.weight"):
            bridge.publish()
        model.merge_adapter()
        with pytest.raises(unstick.RefusedError, match="PEFT has merged"):
            model(TOKENS)


def test_what_cannot_be_served_exactly_is_refused_by_name(sidecar, tmp_path):
    run_job(None, refusals, sidecar.address, tmp_path)
