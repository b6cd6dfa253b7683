"""The real GRPOTrainer, on a CPU. Only vLLM is a stand-in."""

import json
import runpy
import sys
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FSDPModule

import unstick
from support import language_model, training
from support.job import run_job
from support.sidecar import ROOT, succeeds
from support.trl_trainers import grpo


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return run_job(None, generate, tmp_path_factory.mktemp("model"))[0]


def generate(folder):
    return language_model.generate(folder)


def checked(trainer, address):
    """Before each step, compares all that was computed with to the contract and the sidecar."""
    from transformers import TrainerCallback

    witness, expectations = language_model.Witness(trainer.model), {}

    class Check(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            masters = training.gathered(trainer.model)
            assert all(tensor.dtype == torch.float32 for tensor in masters.values())
            expected = language_model.rounded(masters, state.global_step, "--seed", 2)
            witness.assert_saw(expected)
            training.assert_same(training.served(address), expected)
            training.barrier()
            expectations[state.global_step] = expected

    trainer.add_callback(Check())
    return expectations


def train(folder, out, address, resume=None, **settings):
    import unstick.integrations.trl

    trainer = grpo(folder, out, **settings)
    callback = unstick.integrations.trl.attach(trainer, address=address, seed=2)
    expectations = checked(trainer, address)
    trainer.train(resume_from_checkpoint=resume)
    assert isinstance(trainer.model, FSDPModule) == ("fsdp" in settings)
    trainer.save_model(out / "last")
    if training.rank() == 0:
        rounded = succeeds("round", out / "last", out / "served", "--json")
        assert json.loads(rounded)["digest"] == callback.bridge.version.digest
    first, *_, last = expectations.values()
    assert not training.same(first["model.norm.weight"], last["model.norm.weight"])
    return list(expectations), callback.bridge.version.step


def assert_rollouts_agree(address, sequences):
    """Each version has so many sequences at lag 0, and only rounding parts the two sides."""
    with unstick.Client(address) as client:
        history = client.stats_range()
    assert [one.get("mismatch/sequences", 0) for one in history] == sequences
    assert all(one.get("mismatch/log_probability_gap_max", 0) < 0.05 for one in history)


def test_generation_and_training_use_the_served_bits_also_after_a_resume(folder, sidecar, tmp_path):
    saving = {"save_strategy": "steps", "save_steps": 1}
    assert run_job(2, train, folder, tmp_path, sidecar.address, **saving) == [([0, 1, 2], 3)] * 2
    resume = str(tmp_path / "checkpoint-1")
    assert run_job(None, train, folder, tmp_path, sidecar.address, resume) == [([1, 2], 3)]
    assert training.published_steps(sidecar.address) == [0, 1, 2, 3, 1, 2, 3]
    with unstick.Client(sidecar.address) as client:
        digests = [version.digest for version in client.versions()]
    assert digests[1] == digests[4]
    # Each checkpoint says how it was served, and brings the tokenizer.
    for step in (1, 2, 3):
        rounded = succeeds("round", tmp_path / f"checkpoint-{step}", tmp_path / "out", "--json")
        assert json.loads(rounded)["digest"] == digests[step]
    sidecar.cli("pull", tmp_path / "pulled")
    assert {"config.json", "tokenizer.json"} <= {
        file.name for file in (tmp_path / "pulled").iterdir()
    }
    assert_rollouts_agree(sidecar.address, [8, 8, 8, 0, 4, 4, 0])


def train_with_fsdp2(folder, out, address):
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    initialize = AcceleratorState.__init__

    # Accelerate turns FSDP on only if it has GPUs.
    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        initialize(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            fsdp_plugin.set_mixed_precision("bf16")
            self.fsdp_plugin = fsdp_plugin
        if vars(self).get("fsdp_plugin") is not None:
            self.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp
    return train(folder, out, address, fsdp=True, fsdp_config={"version": 2})


def test_accelerates_fsdp2(folder, sidecar, tmp_path):
    assert run_job(2, train_with_fsdp2, folder, tmp_path, sidecar.address) == [([0, 1, 2], 3)] * 2
    assert_rollouts_agree(sidecar.address, [8, 8, 8, 0])


def train_with_settings(folder, out, address):
    import unstick.integrations.trl

    for run, settings in {
        # Each batch of rollouts lasts for two steps.
        "default": {"temperature": 0.5, "num_iterations": 2, "top_k": 9},
        "overridden": {"generation_kwargs": {"temperature": 0.3}, "max_completion_length": 64},
    }.items():
        trainer = grpo(folder, out, **settings)
        callback = unstick.integrations.trl.attach(trainer, address=address, run=run)
        trainer.train()
    return [alarm.name for alarm in callback.bridge.alarms()]


def test_mismatch_is_reported_at_the_temperature_that_each_side_uses(folder, sidecar, tmp_path):
    assert run_job(None, train_with_settings, folder, tmp_path, sidecar.address) == [
        ["policy_mismatch"]
    ]
    assert_rollouts_agree(sidecar.address, [4, 0, 4, 0])


def train_with_vllm(folder, out, address, mode):
    import transformers
    from trl.generation.vllm_generation import VLLMGeneration

    import unstick.integrations.trl

    engine, at_generation = {}, []

    def update_named_params(announced, stream):
        sent = list(stream)
        assert announced == [(name, "bfloat16", list(t.shape)) for name, t in sent]
        engine.update(sent)

    def start(self):
        self.vllm_client, self.llm = mock.MagicMock(), mock.MagicMock()
        self.vllm_client.update_named_params = update_named_params
        runner = self.llm.llm_engine.model_executor.driver_worker.model_runner
        runner.model.load_weights = engine.update
        runner.reload_weights = lambda weights_iterator, **_: engine.update(weights_iterator)

    def generate(self, prompts, **_):
        at_generation.append(dict(engine))
        ids = [torch.randint(1, 200, (3,)).tolist() for _ in prompts]
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        model.load_state_dict(training.served(address))
        log_probs = []
        for prompt, answer in zip(prompts, ids, strict=True):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + answer])).logits[0, -4:-1].float() / 0.7
            log_probs.append(logits.log_softmax(-1)[range(3), answer][:, None].tolist())
        log_probs[0][1] = [None]  # As TRL passes on a NaN.
        return prompts, ids, log_probs, None, None

    # tests/engines/trl has the real one.
    unstick.integrations.trl._reloader = lambda llm, tensors: lambda weights: weights
    VLLMGeneration._init_vllm, VLLMGeneration.generate = start, generate
    trainer = grpo(folder, out, use_vllm=True, vllm_mode=mode, temperature=0.7)
    unstick.integrations.trl.attach(trainer, address=address, seed=2)
    expectations = checked(trainer, address)
    trainer.train()
    assert len(at_generation) == 3
    if mode == "colocate" or training.rank() == 0:
        for held, expected in zip(at_generation, expectations.values(), strict=True):
            del expected["lm_head.weight"]
            training.assert_same(held, expected)


def attach_beside_trls_own_senders(folder, out, address):
    import peft
    from trl.generation.vllm_generation import VLLMGeneration

    from unstick.integrations.trl import attach

    def trainer_with(**state):
        def start(self):
            self.vllm_client = mock.MagicMock()
            vars(self).update(state)

        VLLMGeneration._init_vllm = start
        return grpo(folder, out, use_vllm=True, vllm_mode="server")

    trainer = trainer_with(_weight_transfer_engine=object())
    with pytest.raises(unstick.RefusedError, match="attach before the first evaluation"):
        attach(trainer, address=address)

    # A sender that an evaluation makes after `attach` keeps the function that it finds then.
    trainer = trainer_with()
    attach(trainer, address=address)
    kept = trainer.vllm_generation._iter_named_params
    assert {tensor.dtype for _, tensor in kept()} == {torch.float32}
    trainer.vllm_generation.sync_weights = mock.Mock(side_effect=InterruptedError)
    with pytest.raises(InterruptedError):
        trainer.train()
    assert {tensor.dtype for _, tensor in kept()} == {torch.bfloat16}

    trainer = trainer_with(lora_sync=True)
    trainer.model = trainer.model_wrapped = peft.get_peft_model(trainer.model, peft.LoraConfig())
    attach(trainer, address=address, run="merged", lora="merged")
    with pytest.raises(unstick.RefusedError, match="would send it the masters' adapter"):
        trainer.train()


def test_no_sender_of_trls_goes_round_the_served_bits(folder, sidecar, tmp_path):
    run_job(None, attach_beside_trls_own_senders, folder, tmp_path, sidecar.address)


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_trls_sync_carries_the_served_bits(mode, folder, sidecar, tmp_path):
    run_job(2, train_with_vllm, folder, tmp_path, sidecar.address, mode)
    assert training.published_steps(sidecar.address) == [0, 1, 2, 3]
    assert_rollouts_agree(sidecar.address, [8, 8, 8, 0])
    with unstick.Client(sidecar.address) as client:
        figures = client.stats()
    names = ("tokens", "non_finite", "temperature")
    assert [figures[f"mismatch/{name}"] for name in names] == [22, 2, 0.7]


@pytest.mark.parametrize("mode", ["server", "colocate"])
def test_beside_the_engine_a_sidecar_hands_its_gpu_back(mode, folder, double, serve, tmp_path):
    sidecar = serve("--device", "cuda:0")
    run_job(2, train_with_vllm, folder, tmp_path, sidecar.address, mode)
    assert (sidecar.json("status")["sidecar"]["gpu_used"] == 0) == (mode == "colocate")


def refusals(folder, out):
    import peft
    from trl.generation.vllm_generation import VLLMGeneration

    import unstick.integrations.trl

    dora = peft.LoraConfig(target_modules=["q_proj"], use_dora=True)
    lora = grpo(folder, out, peft_config=dora)
    with pytest.raises(unstick.RefusedError, match="only plain LoRA is served"):
        unstick.integrations.trl.attach(lora)
    trainer = grpo(folder, out)
    trainer.use_transformers_continuous_batching = True
    with pytest.raises(unstick.RefusedError, match="casts the masters"):
        unstick.integrations.trl.attach(trainer)

    VLLMGeneration._init_vllm = lambda self: setattr(self, "llm", mock.MagicMock())
    trainer = grpo(folder, out, use_vllm=True, vllm_mode="colocate")
    unstick.integrations.trl.attach(trainer, format="fp8")
    with pytest.raises(unstick.RefusedError, match="cannot take the format fp8"):
        trainer.train()


def test_what_cannot_be_served_is_refused_at_once(folder, tmp_path):
    run_job(None, refusals, folder, tmp_path)


def example(folder, out):
    sys.argv[1:] = ["--model", folder, "--steps", "2", "--out", str(out)]
    with open(out / "printed", "w") as sys.stdout:
        runpy.run_path(ROOT / "examples/trl_grpo.py", run_name="__main__")
    sys.stdout = sys.__stdout__


def test_the_example(folder, sidecar, tmp_path, monkeypatch):
    monkeypatch.setenv("UNSTICK_ADDRESS", sidecar.address)
    run_job(None, example, folder, tmp_path)
    assert "Step 2 is version 3" in (tmp_path / "printed").read_text()


def mixture_of_experts(address):
    import transformers

    config = transformers.MixtralConfig(
        vocab_size=50,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=4,
    )
    model = transformers.MixtralForCausalLM(config)
    model.gradient_checkpointing_enable()
    optimizer = training.adam(model)
    unstick.attach(model, optimizer, address=address)
    tokens = torch.randint(50, (2, 9))
    for _ in range(2):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        engine = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        engine.load_state_dict(training.served(address))
        expected = engine(tokens, labels=tokens).loss
        expected.backward()
        assert loss == expected
        gradients = {name: g.float() for name, g in training.gradients(engine).items()}
        training.assert_same(training.gradients(model), gradients)
        optimizer.step()


def test_fused_experts_give_the_loss_and_gradients_of_a_bf16_engine(sidecar):
    run_job(None, mixture_of_experts, sidecar.address)
