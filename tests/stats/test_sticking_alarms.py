"""Each alarm on the masters, tripped by real training, and the healthy runs that resemble it."""

import copy
import sys
from unittest import mock

import numpy as np
import optimi
import pytest
import torch
from torch import nn

import unstick
from support.sidecar import ROOT
from support.stats import alarm_names, alarms, names_of, stats
from support.weights import BF16, masters

RATE = 1e-6


def adamw(parameters, lr=RATE):
    return torch.optim.AdamW(parameters, lr=lr)


def stochastic_adamw(parameters):
    with mock.patch.object(sys, "path", [*sys.path, str(ROOT / "build/torchao")]):
        from torchao.optim import _AdamW

    return _AdamW(parameters, lr=RATE, bf16_stochastic_round=True)


def kahan_adamw(parameters):
    return optimi.AdamW(parameters, lr=RATE, kahan_sum=True, foreach=False)


@pytest.fixture(autouse=True)
def _quick_torch():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.compiler.set_stance("force_eager"):
        yield
    torch.set_num_threads(threads)


class Training:
    """Regression on noisy batches, from a bf16 checkpoint."""

    def __init__(self, dtype, make_optimizer=adamw):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Linear(128, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 128)
        )
        for layer in (self.model[0], self.model[3]):
            nn.init.normal_(layer.weight, std=0.02)
        self.model.bfloat16().to(dtype)
        self.optimizer = make_optimizer(list(self.model.parameters()))
        self.step = 0

    def train(self):
        inputs = torch.randn(16, 128)
        weights = {name: value.float() for name, value in self.model.named_parameters()}
        outputs = torch.func.functional_call(self.model, weights, inputs)
        (outputs - inputs).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def run(self, sidecar, steps, *, published=torch.float32, train=True, **options):
        """The alarms that stand after each version."""
        found = []
        with unstick.Publisher(sidecar.address, **options) as publisher:
            for _ in range(steps):
                state = {n: t.to(published) for n, t in self.model.state_dict().items()}
                publisher.publish(state, self.step)
                found.append(alarm_names(sidecar))
                self.step += 1
                if train:
                    self.train()
        return found


@pytest.fixture
def sidecar(serve):
    return serve()


@pytest.mark.filterwarnings("ignore:no tensor is float32")
@pytest.mark.parametrize("published", [torch.float32, torch.bfloat16])
def test_bf16_masters_earn_a_note_and_then_the_alarm(sidecar, published):
    training = Training(torch.bfloat16)
    assert training.run(sidecar, 3, published=published) == [[]] * 3
    assert names_of(alarms(sidecar).notes) == ["masters_bf16"]

    found = training.run(sidecar, 60, published=published)
    assert found[25:] == [["masters_bf16"]] * 35
    sidecar.restart()
    response = alarms(sidecar)
    assert not response.notes
    assert "stand still" in response.alarms[0].seen
    assert "float32" in response.alarms[0].fix
    assert stats(sidecar)[0].model.master_moved < 0.05


@pytest.mark.parametrize("restart", [False, True])
def test_masters_that_turn_bf16_on_resuming_are_found(sidecar, restart):
    training = Training(torch.float32)
    assert not any(training.run(sidecar, 40))
    if restart:
        sidecar.restart()
    training.optimizer = adamw(training.model.bfloat16().parameters())
    assert training.run(sidecar, 40)[-1] == ["masters_bf16"]


@pytest.mark.parametrize("make_optimizer", [stochastic_adamw, kahan_adamw])
def test_sound_bf16_optimizers_raise_nothing(sidecar, make_optimizer):
    assert not any(Training(torch.bfloat16, make_optimizer).run(sidecar, 200))
    model = stats(sidecar)[0].model
    assert model.on_grid == 1
    assert model.master_moved > 1 / 3
    assert not alarms(sidecar).notes


def test_a_frozen_bf16_base_with_one_small_trained_tensor_raises_nothing(sidecar):
    training = Training(torch.float32, lambda parameters: adamw(parameters[-1:]))
    assert not any(training.run(sidecar, 40))
    assert stats(sidecar)[0].model.master_moved < 0.01
    assert not alarms(sidecar).notes


def test_a_healthy_run_of_500_steps_raises_nothing(sidecar):
    training = Training(torch.float32)
    model, optimizer = training.model, training.optimizer
    engine = copy.deepcopy(model).bfloat16().requires_grad_(False)
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 20, 1))
    with (
        unstick.attach(model, optimizer, address=sidecar.address) as bridge,
        unstick.Subscriber(sidecar.address, name="engine") as subscriber,
    ):
        for step in range(500):
            inputs = torch.randn(4, 128)
            outputs = model(inputs)
            if subscriber.held:
                # Each output stands for a token. One row at a time, as an engine decodes.
                sampled = torch.stack([engine(row) for row in inputs.bfloat16()])
                sides = (side.float().log_softmax(-1) for side in (outputs, sampled))
                assert bridge.report_mismatch(*sides, rollout_version=subscriber.held)
            (outputs - inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            warm_up.step()
            if step % 2:
                subscriber.load_into(engine.state_dict())
            assert alarm_names(sidecar) == [], step
    assert not alarms(sidecar).notes
    (last,) = stats(sidecar)
    assert last.version.step == 500
    assert [one.mismatch[0].lag for one in stats(sidecar, newest=3)[:2]] == [0, 1]
    assert last.model.update_delivered == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("mode", ["stochastic", "nearest"])
def test_an_optimizer_that_stops_stepping_is_found(sidecar, mode):
    training = Training(torch.float32, lambda parameters: adamw(parameters, 1e-3))
    assert not any(training.run(sidecar, 5, mode=mode))
    found = training.run(sidecar, 5, train=False)
    assert found == [[], [], [], ["masters_frozen"], ["masters_frozen"]]
    assert (stats(sidecar)[0].model.changed > 0.2) == (mode == "stochastic")
    assert training.run(sidecar, 2)[-1] == []


@pytest.mark.parametrize("moving", ["kept", "one unsampled weight"])
def test_movement_outside_the_sample_is_not_frozen(serve, moving):
    sidecar = serve("--sample-every", "100000")
    tensors = {"table": masters(500_000).astype(BF16).astype(np.float32), "gate": masters(4)}
    with unstick.Publisher(sidecar.address, keep=["gate"]) as publisher:
        for step in range(6):
            tensors["gate" if moving == "kept" else "table"][1] = step
            publisher.publish(tensors, step)
    assert stats(sidecar)[0].model.master_moved == 0
    assert alarm_names(sidecar) == []


def test_nearest_rounding_sticks_within_a_few_steps(sidecar):
    found = Training(torch.float32).run(sidecar, 12, mode="nearest")
    assert found[:3] == [[]] * 3
    assert found[7:] == [["updates_sticking"]] * 5
    assert "stochastic" in alarms(sidecar).alarms[0].fix


@pytest.mark.parametrize(
    ("mode", "rate"), [("stochastic", 1e-8), ("held", 1e-6), ("nearest", 1e-3)]
)
def test_updates_that_arrive_do_not_stick(sidecar, mode, rate):
    training = Training(torch.float32, lambda parameters: adamw(parameters, rate))
    assert not any(training.run(sidecar, 30, mode=mode))


def test_nearest_rounding_from_a_true_fp32_start_does_not_stick(sidecar):
    """Few weights cross a boundary, but each by a whole step, so all of the update arrives."""
    training = Training(torch.float32)
    for layer in (training.model[0], training.model[3]):
        nn.init.normal_(layer.weight, std=0.02)
    assert not any(training.run(sidecar, 30, mode="nearest"))
    assert stats(sidecar)[0].model.stuck > 0.7


def test_the_limits_are_settings(serve):
    sidecar = serve("--alarm-versions", "1", "--alarm-delivered", "0")
    training = Training(torch.float32)
    assert not any(training.run(sidecar, 10, mode="nearest"))
    assert training.run(sidecar, 2, train=False) == [[], ["masters_frozen"]]


def drift(sidecar, start, steps, **options):
    """One launch, whose masters move from `start` as far as Adam could take them."""
    with unstick.Publisher(sidecar.address, **options) as publisher:
        for step in steps:
            publisher.publish({"w": start + np.float32(RATE * step) * DIRECTION}, step)
    return stats(sidecar)[0].base_version, alarm_names(sidecar), names_of(alarms(sidecar).notes)


def checkpoint(weights):
    return weights.astype(BF16).astype(np.float32)


START = checkpoint(masters(100_000))
DIRECTION = np.sign(masters(100_000, seed=1))
OTHER = checkpoint(masters(100_000, seed=2))
FINE_TUNED = checkpoint(START + OTHER / 50)


@pytest.mark.parametrize(
    ("start", "first_step", "restart"),
    [(OTHER, 1, False), (FINE_TUNED, 0, True), (FINE_TUNED, 2, False), (FINE_TUNED, 7, True)],
    ids=["another model", "an earlier step", "a step in between", "the next step"],
)
def test_a_second_stuck_job_gets_a_new_base_and_its_own_alarm(sidecar, start, first_step, restart):
    assert drift(sidecar, START, range(1, 7), mode="nearest") == (1, ["updates_sticking"], [])
    if restart:
        sidecar.restart()
    start = start - np.float32(RATE * (first_step - 1)) * DIRECTION
    steps = range(first_step, first_step + 21)
    assert drift(sidecar, start, steps[:2]) == (7, [], ["new_base"])
    assert "version 7 do not continue" in alarms(sidecar).notes[0].seen
    assert not stats(sidecar, first=7, last=7)[0].model.HasField("stuck_last")
    assert drift(sidecar, start, steps[2:6]) == (7, ["updates_sticking"], ["new_base"])
    assert drift(sidecar, start, steps[6:])[2] == []


def test_another_model_after_a_single_version_gets_a_new_base(sidecar):
    drift(sidecar, START, [1])
    assert drift(sidecar, OTHER, [50]) == (2, [], ["new_base"])


def test_another_checkpoint_that_is_loaded_into_a_live_trainer_gets_a_new_base(sidecar):
    with unstick.Publisher(sidecar.address) as publisher:
        for step, start in [(1, START), (2, START), (1, FINE_TUNED)]:
            publisher.publish({"w": start + np.float32(RATE * step)}, step)
    assert stats(sidecar)[0].base_version == 3


def test_resuming_and_publishing_checkpoints_keep_the_base(sidecar):
    for steps in ([1], [500], [501, 1000], [3], [2, 3], [5000]):
        assert drift(sidecar, START, steps) == (1, [], [])
    assert drift(sidecar, START, [1])[2] == ["new_base"]  # It starts over.
