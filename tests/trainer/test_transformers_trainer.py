"""One line serves or observes any transformers Trainer, and its log gets the figures."""

import json
import math

import pytest
import torch

import unstick
from support import language_model, training, trl_trainers
from support.job import run_job
from support.sidecar import succeeds


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return run_job(None, generate, tmp_path_factory.mktemp("model"))[0]


def generate(folder):
    return language_model.generate(folder)


def listen(trainer):
    """As the callbacks of W&B and TensorBoard do, which are there before ours."""
    from transformers import TrainerCallback

    heard = []

    class Listener(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard.append(dict(logs))

    trainer.add_callback(Listener())
    return heard


def each_kind(folder, out, address):
    from transformers import TrainerCallback

    import unstick.integrations.transformers

    class Check(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            expected = language_model.rounded(training.gathered(trainer.model), state.global_step)
            witness.assert_saw(expected)
            training.assert_same(training.served(address, kind), expected)
            # Neither this nor the optimizer's own count decides on the step.
            trainer.optimizer.optimizer.state.clear()

    first = {}
    for kind in ("Trainer", "SFT", "DPO", "RLOO"):
        trainer = trl_trainers.other(kind, folder, out, logging_steps=1)
        heard, witness = listen(trainer), language_model.Witness(trainer.model)
        unstick.integrations.transformers.attach(trainer, address=address, run=kind)
        trainer.add_callback(Check())
        trainer.train()
        assert training.published_steps(address, kind) == [0, 1, 2, 3]
        assert [logs["unstick/version"] for logs in heard[:3]] == [2, 3, 4]
        assert heard[2]["unstick/changed"] > 0
        first[kind] = heard[0]
    return first


def test_each_kind_of_trainer_computes_with_the_served_bits(folder, sidecar, tmp_path):
    (first,) = run_job(None, each_kind, folder, tmp_path, sidecar.address)
    assert first["RLOO"]["kl"] == 0
    assert first["DPO"]["loss"] == pytest.approx(math.log(2), abs=1e-6)


def with_a_kl_term(folder, out, address):
    import peft

    import unstick.integrations.trl

    kl = {}
    for form in (None, "adapter", "merged"):
        config = form and peft.LoraConfig(target_modules=["q_proj", "up_proj"])
        settings = {"beta": 0.1, "logging_steps": 1, "learning_rate": 1e-2}
        trainer = trl_trainers.grpo(folder, out, peft_config=config, **settings)
        heard = listen(trainer)
        unstick.integrations.trl.attach(trainer, address=address, run=str(form), lora=form)
        trainer.train()
        kl[form] = [logs["kl"] for logs in heard[:3]]
    return kl


def test_kl_starts_at_zero(folder, sidecar, tmp_path):
    for kl in run_job(None, with_a_kl_term, folder, tmp_path, sidecar.address)[0].values():
        assert kl[0] == 0 < kl[2]


def keep_the_best(folder, out, address):
    import unstick.integrations.transformers

    each_step = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "save_strategy": "steps",
        "save_steps": 1,
    }
    worst = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = trl_trainers.other("Trainer", folder, out, **each_step, **worst)
    unstick.integrations.transformers.attach(trainer, address=address)
    trainer.train()
    trainer.save_model(out / "last")
    return trainer.state.best_global_step


def test_the_run_ends_with_the_best_model_if_the_trainer_does(folder, sidecar, tmp_path):
    assert run_job(None, keep_the_best, folder, tmp_path, sidecar.address) == [1]
    with unstick.Client(sidecar.address) as client:
        versions = client.versions()
    assert [version.step for version in versions] == [0, 1, 2, 3, 1]
    rounded = json.loads(succeeds("round", tmp_path / "last", tmp_path / "served", "--json"))
    assert versions[-1].digest == versions[1].digest == rounded["digest"]


def observed(folder, out, address):
    import unstick.integrations.transformers

    ends = []
    for observe in (False, True):
        settings = {"logging_steps": 1, "learning_rate": 2e-6, "max_steps": 5}
        trainer = trl_trainers.grpo(folder, out, **settings)
        heard = listen(trainer)
        if observe:
            unstick.integrations.transformers.observe(trainer, address=address)
            with pytest.raises(unstick.RefusedError, match="attached already, or observed"):
                unstick.integrations.transformers.attach(trainer)
        trainer.train()
        ends.append(training.gathered(trainer.model))
    training.assert_same(*ends)
    assert all(tensor.dtype == torch.float32 for tensor in ends[1].values())
    return heard[4]


def test_an_observed_trainer_ends_with_the_same_bits_and_logs_its_alarm(folder, sidecar, tmp_path):
    (last,) = run_job(None, observed, folder, tmp_path, sidecar.address)
    assert last["unstick/alarm/updates_sticking"] == 1
    assert last["unstick/update_delivered"] < 0.5
    assert last["unstick/mismatch/k3"] < 0.01
