"""TRL's real trainers with a real vLLM server, which Unstick keeps on each version.

They train a small generated model, or the one that UNSTICK_TEST_MODEL names.
"""

import itertools
import json
import os
import runpy

import pytest
import transformers
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file

import unstick
import unstick.integrations.trl
from support.sidecar import ROOT
from support.vllm_server import LOADS_ADAPTERS, Vllm
from support.vllm_with_trl import FlashAttention, reward

pytestmark = pytest.mark.timeout(900)

STEPS = 3
REAL_MODEL = os.environ.get("UNSTICK_TEST_MODEL")
# The gap is what bf16 arithmetic alone puts between two log-probabilities.
RATE, GAP = (1e-3, 0.5) if REAL_MODEL else (1e-2, 0.03)
# TRL asks for a weight-transfer backend, and for slots that Unstick does not use.
FLAGS = "--enable-lora", "--max-loras", 3, "--weight-transfer-config", '{"backend": "nccl"}'
PROMPTS = [[{"role": "user", "content": f"Name {n} colours."}] for n in range(200)]
_names = (f"fresh-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source, folder = (
        runpy.run_path(ROOT / "examples/demo/model_source.py"),
        tmp_path_factory.mktemp("model"),
    )
    if REAL_MODEL:
        found = source["find_model"](REAL_MODEL, folder)
        assert found != folder, f"{REAL_MODEL} has not been downloaded"
        return found
    return source["generate"](folder)


@pytest.fixture(scope="module")
def servers(model, tmp_path_factory):
    """TRL's, and a second one with no plug-in."""
    logs, stock = tmp_path_factory.mktemp("logs"), LOADS_ADAPTERS | {"VLLM_PLUGINS": "host"}
    with (
        Vllm(
            logs, model, *FLAGS, "--served-model-name", model, env=LOADS_ADAPTERS, wait=False
        ) as first,
        Vllm(logs, model, *FLAGS, env=stock, wait=False) as second,
    ):
        yield first.wait(), second.wait()


def settings(folder):
    return {
        "output_dir": str(folder / "out"),
        "use_cpu": True,
        "max_steps": STEPS,
        "learning_rate": RATE,
        "per_device_train_batch_size": 4,
        "num_generations": 2,
        "max_completion_length": 6,
        "logging_steps": 1,
        "save_strategy": "no",
    }


def lora():
    return LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")


def grpo(model, server, folder, monkeypatch):
    from trl import GRPOConfig, GRPOTrainer
    from trl.generation.vllm_client import VLLMClient

    # The trainer's constructor opens an NCCL group, which takes a GPU, and is then not used.
    monkeypatch.setattr(VLLMClient, "init_communicator", lambda *_, **__: None)
    arguments = GRPOConfig(
        use_vllm=True, vllm_mode="server", vllm_server_base_url=server.url, **settings(folder)
    )
    data = Dataset.from_dict({"prompt": PROMPTS})
    return GRPOTrainer(str(model), reward, arguments, data, peft_config=lora())


def async_grpo(model, server, folder, monkeypatch, peft_config=None):
    from trl.trainer import async_grpo_trainer as module

    monkeypatch.setattr(module, "_flash_attn", lambda *_: FlashAttention)
    monkeypatch.setattr(module, "get_peak_flops_per_device", lambda *_: None)
    arguments = module.AsyncGRPOConfig(
        vllm_server_base_url=server.url,
        max_staleness=1,
        token_budget=128,
        **settings(folder),
    )
    data = Dataset.from_dict({"prompt": PROMPTS})
    return module.AsyncGRPOTrainer(str(model), reward, arguments, data, peft_config=peft_config)


class Updates(transformers.TrainerCallback):
    """Notes what the server answers after each sync, and pulls that version."""

    def __init__(self, sidecar, server, run, folder, **request):
        self._sidecar, self._server, self._run, self._folder = sidecar, server, run, folder
        self._request = request
        self.answers, self.folders, self.delivered = [], [], []

    def note(self):
        with unstick.Client(self._sidecar.address, run=self._run) as client:
            status = client.status()
        (engine,) = status.engines
        assert (engine.serving, engine.verification) == (status.current, "read-back")
        assert engine.last_fault is None
        (rank,) = (one for one in status.subscribers if one.name == engine.name)
        self.delivered.append(rank.bytes_delivered)
        self.answers.append(self._server.logprobs(**self._request))
        self.folders.append(self._folder / f"version-{status.current.number}")
        self._sidecar.cli("pull", self.folders[-1], "--run", self._run)

    def on_step_end(self, *_, **__):
        self.note()

    def check_adapters(self, second):
        assert len(set(map(json.dumps, self.answers))) == STEPS
        for answer, folder, delivered in zip(
            self.answers, self.folders, self.delivered, strict=True
        ):
            second.load_adapter(name := next(_names), folder)
            assert answer == second.logprobs(model=name)
            tensors = load_file(folder / "adapter_model.safetensors")
            assert all(".lora_" in name for name in tensors)
            assert 0 < delivered <= sum(tensor.nbytes for tensor in tensors.values())
        print(f"Each sync delivered {self.delivered} bytes.")


def check_gaps(gaps):
    """For each step, between the log-probabilities of the server and of the forward pass."""
    print(f"The largest gaps were {gaps}.")
    assert len(gaps) == STEPS
    assert max(gaps) < GAP


def compare_each_pass(trainer, server, **request):
    """Asynchronous rollouts may be versions old, so the server scores one of them again."""
    gaps = []

    def compare(_, args, inputs, outputs):
        tokens, positions, labels = (
            inputs[name][0].tolist() for name in ("input_ids", "position_ids", "shift_labels")
        )
        first = [token for at, token in enumerate(tokens) if positions[at] == at]
        scored = server.complete(first, max_tokens=1, prompt_logprobs=0, **request)
        gaps.append(
            max(
                abs(outputs.log_probs[0, at].item() - scores[str(token)]["logprob"])
                for at, (token, scores) in enumerate(
                    zip(first[1:], scored["prompt_logprobs"][1:], strict=True)
                )
                if labels[at] == token
            )
        )

    trainer.model.register_forward_hook(compare, with_kwargs=True)
    return gaps


def test_grpo_trains_an_adapter(model, servers, serve, tmp_path, monkeypatch):
    (server, second), sidecar = servers, serve()
    trainer = grpo(model, server, tmp_path, monkeypatch)
    attached = unstick.integrations.trl.attach(
        trainer, address=sidecar.address, run="grpo", lora="adapter"
    )
    updates, asked_for = Updates(sidecar, server, "grpo", tmp_path, model="grpo"), []
    client = trainer.vllm_generation.vllm_client
    post = client._post

    def note_and_post(url, json):
        asked_for.append(json["model"])
        updates.note()
        return post(url, json=json)

    client._post = note_and_post
    trainer.train()
    with attached.bridge:
        assert asked_for == ["grpo"] * STEPS
        updates.check_adapters(second)
        key = "sampling/sampling_logp_difference/max"
        check_gaps([entry[key] for entry in trainer.state.log_history if key in entry])


def test_grpo_stops_if_its_server_is_not_the_one_that_is_driven(
    model, servers, serve, tmp_path, monkeypatch
):
    (server, second), sidecar = servers, serve()
    sidecar.cli("engines", "add", server.url, "--run", "other")
    trainer = grpo(model, second, tmp_path, monkeypatch)
    attached = unstick.integrations.trl.attach(
        trainer, address=sidecar.address, run="other", lora="adapter"
    )
    with pytest.raises(unstick.UnstickError, match=f"TRL generates with {second.url}"):
        trainer.train()
    attached.bridge.close()


def test_async_grpo_trains_an_adapter(model, servers, serve, tmp_path, monkeypatch):
    (server, second), sidecar = servers, serve()
    trainer = async_grpo(model, server, tmp_path, monkeypatch, lora())
    attached = unstick.integrations.trl.attach(trainer, address=sidecar.address, run="async")
    trainer.add_callback(updates := Updates(sidecar, server, "async", tmp_path, model="async"))
    gaps = compare_each_pass(trainer, server, model="async")
    trainer.train()
    with attached.bridge as bridge:
        assert bridge.version == trainer.model_version == STEPS + 1
        assert trainer.rollout_worker._loop_kwargs["model_name"] == "async"
        updates.check_adapters(second)
        check_gaps(gaps)


def test_async_grpo_trains_a_whole_model(model, servers, serve, tmp_path, monkeypatch):
    (server, _), sidecar = servers, serve()
    trainer = async_grpo(model, server, tmp_path, monkeypatch)
    attached = unstick.integrations.trl.attach(trainer, address=sidecar.address)
    trainer.add_callback(updates := Updates(sidecar, server, "default", tmp_path))
    gaps = compare_each_pass(trainer, server)
    try:
        trainer.train()
        attached.bridge.close()
    finally:  # The other tests need its base back.
        sidecar.cli("push", model, "--step", 0, "--afresh")
        sidecar.cli("engines", "wait")
    assert len(set(map(json.dumps, updates.answers))) == STEPS
    check_gaps(gaps)
