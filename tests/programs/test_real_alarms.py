"""The alarms on SmolLM2-135M-Instruct: real faults, and healthy runs that resemble them."""

import os
import re
import subprocess
import sys
from unittest import mock

import optimi
import pytest
import torch

import unstick
from support.job import run_job
from support.sidecar import ROOT, eventually
from support.stats import alarms, names_of, stats
from support.weights import publish_together

with mock.patch.object(sys, "path", [*sys.path, str(ROOT), str(ROOT / "examples/grpo")]):
    from bench.study import grpo, task
    from bench.study.plan import Plan
    from bench.study.policy import load_model, log_probabilities

    from policy import multiply_in_fp32

pytestmark = pytest.mark.timeout(1200)
MISMATCH = ["policy_mismatch"]


@pytest.fixture(scope="module")
def folder():
    from huggingface_hub import errors, snapshot_download

    patterns = {"allow_patterns": ["*.safetensors", "*.json", "*.txt"], "ignore_patterns": "*/*"}
    try:
        return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", **patterns)
    except errors.LocalEntryNotFoundError:
        pytest.skip("huggingface.co could not be reached for SmolLM2-135M-Instruct")


@pytest.fixture
def sidecar(serve):
    return serve("--alarm-silent-seconds", "20")


def standing(sidecar):
    found = alarms(sidecar)
    return names_of(found.alarms), names_of(found.notes)


class Grpo:
    """The study's training. The two sides have different attention kernels."""

    def __init__(self, folder):
        self.problems, *_ = task.problems_of(Plan(model=folder))
        self.trainer = load_model(folder, torch.float32, "sdpa")
        self.engine = load_model(folder, torch.bfloat16, "eager").requires_grad_(False)
        self.optimizer = torch.optim.AdamW(
            self.trainer.parameters(), lr=1e-6, weight_decay=0, fused=True
        )
        self.random = torch.Generator().manual_seed(1)

    def step(self, temperature=1.0):
        """Both sides' log-probabilities of 192 tokens. Only the engine knows the temperature."""
        problems = self.problems.draw(12, self.random)
        offered = (log_probabilities(self.engine, problems) / temperature).log_softmax(-1)
        tokens = grpo.sample(offered, 16, self.random)
        scores = log_probabilities(self.trainer, problems).gather(2, tokens)[:, 0]
        grpo.loss(scores, grpo.judge(tokens, problems.answers)[0]).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return scores, offered.gather(2, tokens)[:, 0]


def test_a_healthy_run_is_quiet_until_each_fault_of_its_engine(sidecar, folder):
    run = Grpo(folder)
    weights = run.engine.state_dict()  # Two of them share their memory.
    with (
        unstick.attach(run.trainer, run.optimizer, address=sidecar.address) as bridge,
        unstick.Subscriber(sidecar.address, name="engine") as engine,
        unstick.Subscriber(sidecar.address, name="evaluator") as evaluator,
    ):

        def step(*, loads=True, **options):
            version = bridge.version
            if loads:
                engine.load_into(weights)
            if version % 4 == 1:  # It is silent and behind in between.
                evaluator.load_into({"model.norm.weight": weights["model.norm.weight"].clone()})
            bridge.report_mismatch(*run.step(**options), rollout_version=version)
            return standing(sidecar)

        bridge.publish()
        run.optimizer.param_groups[0]["lr"] = 0  # A warm-up, with every master on the bf16 grid.
        assert [step() for _ in range(2)] == [([], ["masters_bf16"])] * 2
        run.optimizer.param_groups[0]["lr"] = 1e-6
        assert [step() for _ in range(3)] == [([], [])] * 3
        assert stats(sidecar)[0].model.stuck > 0.8
        assert all(one.mismatch[0].k3 > 1e-3 for one in stats(sidecar, first=1, last=5))

        assert [step(temperature=0.8)[0] for _ in range(3)] == [[], [], MISMATCH]
        assert step() == ([], [])

        run.engine.model.rotary_emb.inv_freq.neg_()
        assert [step()[0] for _ in range(3)] == [[], [], MISMATCH]
        run.engine.model.rotary_emb.inv_freq.neg_()
        assert step() == ([], [])

        # It stops loading, and its rollouts still claim the current version.
        assert any("policy_mismatch" in step(loads=False)[0] for _ in range(8))
        assert step()[0] == []  # After three faults, a note may say that one comes and goes.


def test_rounding_for_the_rollouts_only(sidecar, folder):
    run = Grpo(folder)
    nearest = {"run": "cast", "mode": "nearest", "publish_every": None}
    with (
        unstick.attach(run.trainer, run.optimizer, address=sidecar.address, **nearest),
        unstick.Publisher(sidecar.address) as publisher,
        unstick.Subscriber(sidecar.address, name="engine") as engine,
        unstick.Client(sidecar.address) as client,
    ):

        def step(number):
            publisher.publish(run.trainer.state_dict(), number)
            version = engine.load_into(run.engine.state_dict())
            client.report_mismatch(*run.step(), trainer_version=version, rollout_version=version)
            return standing(sidecar)[0]

        assert next(filter(None, map(step, range(10))), None) == MISMATCH


@pytest.mark.filterwarnings("ignore:no tensor is float32")
def test_bf16_masters_and_the_usual_cast_beside_their_sound_twins(serve, folder):
    """Each run trains a layer of its own, and publishes that."""
    sidecar = serve("--sample-every", "35")  # About 100,000 weights.
    problems, *_ = task.problems_of(Plan(model=folder))
    model = load_model(folder, torch.bfloat16, "sdpa").requires_grad_(False)
    names = ["bf16", "kahan", "nearest", "stochastic"]
    layers = dict(zip(names, model.model.layers[-4:].requires_grad_(), strict=True))
    masters = {run: dict(layer.named_parameters()) for run, layer in layers.items()}
    for run in ("nearest", "stochastic"):
        masters[run] = {name: one.detach().float() for name, one in masters[run].items()}
    optimizers = [
        optimi.AdamW(one.values(), lr=1e-6, kahan_sum=run == "kahan", foreach=False)
        for run, one in masters.items()
    ]
    modes = {run: "nearest" if run == "nearest" else "stochastic" for run in names}
    publishers = {
        run: unstick.Publisher(sidecar.address, run=run, mode=modes[run]) for run in names
    }
    random, seen = torch.Generator().manual_seed(1), {}
    for step in range(30):
        for run, publisher in publishers.items():
            publisher.publish(masters[run], step)
        found = alarms(sidecar).alarms
        for one, name in zip(found, names_of(found), strict=True):
            seen.setdefault((one.run, name), step)
        drawn = problems.draw(2, random)
        (-log_probabilities(model, drawn)[:, 0].gather(1, drawn.answers).mean()).backward()
        for run, layer in layers.items():
            for name, master in masters[run].items():
                master.grad = layer.get_parameter(name).grad.to(master.dtype)
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    for publisher in publishers.values():
        publisher.close()
    print("first at step:", seen)
    assert seen.keys() == {("bf16", "masters_bf16"), ("nearest", "updates_sticking")}


def test_replicas_that_resume_after_a_crash_are_quiet(serve, sidecar, folder):
    member = serve("--join", sidecar.address, "--name", "member")
    run = Grpo(folder)
    for step in (1, 2, 3):
        run.step()
        publish_together(member, [run.trainer.state_dict()] * 2, step)  # A launch for each.
        assert standing(sidecar) == ([], [])
        if step == 2:
            sidecar.restart()
    (last,) = stats(sidecar)
    assert (last.version.number, last.version.world_size, last.base_version) == (3, 2, 1)


def test_servers_that_are_nearly_full_restarted_and_retired_are_quiet(serve, folder, tmp_path):
    """The look-alikes of cannot_serve, disk_failing, weights_missing and sidecar_lost."""
    head = serve("--weights-dir", tmp_path, "--weights-kept", "1")
    member = serve("--join", head.address, "--name", "member", "--max-clients", "2")
    run = Grpo(folder)
    weights = run.engine.state_dict()
    with unstick.Subscriber(member.address, name="engine") as engine:  # One place is left.
        with unstick.Publisher(head.address) as publisher:
            for step in (1, 2):  # The second file pushes the first off the disk.
                run.step()
                publisher.publish(run.trainer.state_dict(), step)
                assert engine.load_into(weights) == step
                assert standing(head)[0] == []
        assert head.stop() == 0
        head.start()
        with unstick.Subscriber(head.address, name="late") as late:  # No trainer is there.
            assert late.load_into(weights) == 2
            assert standing(head)[0] == []
    eventually(lambda: "member" in head.cli("status"))
    assert member.stop() == 0
    eventually(lambda: "sidecar_lost" in standing(head)[1])
    assert standing(head)[0] == []


@pytest.mark.filterwarnings("ignore:the rows of")  # Their width matters only to engines.
def test_fp8_weights_that_grow_and_a_step_that_overflows_are_quiet(sidecar, folder):
    """The look-alikes of weights_saturated and steps_refused, and then their faults."""
    run = Grpo(folder)
    masters = run.trainer.state_dict()
    grown, norm = masters["model.layers.0.mlp.up_proj.weight"], masters["model.norm.weight"]
    overflowed = masters | {"model.norm.weight": norm * torch.inf}
    with unstick.Publisher(sidecar.address, format="fp8") as publisher:

        def refuse(step):
            with pytest.raises(unstick.RefusedError):
                publisher.publish(overflowed, step)
            return standing(sidecar)[0]

        publisher.publish(masters, 0)
        assert refuse(1) == []
        run.step()
        grown *= 1.9
        publisher.publish(masters, 2)
        assert standing(sidecar) == ([], [])

        assert [refuse(step) for step in (3, 4, 5)] == [[], [], ["steps_refused"]]
        grown *= 4
        with pytest.warns(unstick.UnstickWarning, match="too large for their fp8 exponents"):
            publisher.publish(masters, 6)
        assert standing(sidecar)[0] == ["weights_saturated"]


def grpo_with_trl(folder, out, address):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    import unstick.integrations.trl

    sizes = {"per_device_train_batch_size": 12, "num_generations": 4, "max_completion_length": 12}
    trainer = GRPOTrainer(
        model=folder,
        reward_funcs=lambda completions, **_: [float(len(text)) for text in completions],
        train_dataset=Dataset.from_dict({"prompt": ["The sea is", "In winter,", "A city has"] * 5}),
        # Autocast would undo multiply_in_fp32. The weights and activations are bf16 all the same.
        args=GRPOConfig(out, max_steps=5, use_cpu=True, bf16=False, save_strategy="no", **sizes),
    )
    multiply_in_fp32(trainer.model)
    callback = unstick.integrations.trl.attach(trainer, address=address)
    trainer.train()
    callback.bridge.close()


def test_five_healthy_steps_of_trl(sidecar, folder, tmp_path):
    run_job(None, grpo_with_trl, folder, str(tmp_path), sidecar.address)
    reported = [one.mismatch[0] for one in stats(sidecar, first=1, last=5)]
    print("k3:", [one.k3 for one in reported])
    assert sum(one.tokens for one in reported) > 500  # Enough for an alarm.
    assert sidecar.cli("doctor").startswith("No alarms.\n")


def test_the_demo_ends_with_a_content_doctor(folder):
    # Six steps have enough tokens for an alarm.
    command = [sys.executable, ROOT / "examples/demo/demo.py", "--model", folder, "--steps", "6"]
    output = subprocess.check_output(command, text=True, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    print(output)
    assert re.search(r"\$ unstick doctor\nNo alarms\.\n\nLooked at .*\n(  .*\n)+\Z", output)
    assert "not checked" not in output
