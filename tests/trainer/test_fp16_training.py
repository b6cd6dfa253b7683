"""Training in the fp16 mode, with PyTorch's cast as the truth."""

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecision, MixedPrecisionPolicy
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import unstick
from support import toy, training
from support.job import run_job

WRAPS = {
    "ddp": toy.ddp,
    "fsdp1": lambda m: toy.fsdp1(m, mixed_precision=MixedPrecision(torch.float16, torch.float32)),
    "fsdp2": lambda m: toy.fsdp2(m, mp_policy=MixedPrecisionPolicy(torch.float16, torch.float32)),
}


def cast(model):
    return {
        name: tensor if name.endswith(("shift", "count")) else tensor.half()
        for name, tensor in training.gathered(model).items()
    }


def scaled_step(scaler, loss, optimizers, spoil=None):
    """The scaler skips an optimizer that holds the parameter `spoil`."""
    scaler.scale(loss).backward()
    if spoil is not None:
        spoil.grad.mul_(torch.inf)
    for optimizer in optimizers:
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()


def scaled_steps(address):
    for run, wrap in WRAPS.items():
        model = wrap(toy.Toy())
        optimizer = training.adam(model)
        scaler = (ShardedGradScaler if run == "fsdp1" else torch.amp.GradScaler)("cpu", 128.0)
        options = {"address": address, "run": run, "mode": "fp16", "publish_every": 2}
        with unstick.attach(model, optimizer, **options) as bridge:
            for skips in (False, True, False):
                before = cast(model)
                factor = 1e30 if skips else 1
                scaled_step(scaler, factor * model(toy.batch()), [optimizer])
                expected = cast(model)
                assert training.same(before["head.weight"], expected["head.weight"]) == skips
                training.assert_computes_with(model, expected)
            assert bridge.version.step == 2
            assert training.published_steps(address, run) == [0, 2]
            training.assert_same(training.served(address, run), expected)

    for wrap in (toy.fsdp1, toy.fsdp2):
        model = wrap(toy.Toy())
        with pytest.raises(unstick.RefusedError, match=r"to torch\.bfloat16, but in mode fp16"):
            unstick.attach(model, training.adam(model), address=address, run="ddp")
    model = WRAPS["fsdp1"](toy.Toy())
    with pytest.raises(unstick.RefusedError, match='mode="fp16" serves float16'):
        unstick.attach(model, training.adam(model), address=address)


def test_each_setup_trains_under_a_loss_scaler(sidecar):
    run_job(2, scaled_steps, sidecar.address)


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))


def test_a_skip_inside_a_fused_optimizer_makes_no_version(sidecar):
    model, scaler = layers(), torch.amp.GradScaler("cpu", 128.0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    with unstick.attach(model, optimizer, address=sidecar.address, mode="fp16") as bridge:
        for spoil, step in [(model[0].bias, 0), (None, 1), (model[0].bias, 1), (None, 2)]:
            output = model(torch.ones(3))
            assert output.dtype == torch.float16
            scaled_step(scaler, output.float().sum(), [optimizer], spoil)
            assert (bridge.version, bridge.version.step) == (step + 1, step)
            training.assert_same(training.served(sidecar.address), cast(model))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_skip_of_one_optimizer_leaves_later_versions_whole(sidecar, kind):
    model, scaler = layers(), torch.amp.GradScaler("cpu", 128.0)
    optimizers = [kind(layer.parameters(), 0.01) for layer in model]
    with unstick.attach(model, optimizers, address=sidecar.address, mode="fp16"):
        for spoil in (model[0].bias, None, None):
            scaled_step(scaler, model(torch.ones(3)).float().sum(), optimizers, spoil)
        assert training.published_steps(sidecar.address) == [0, 1, 2, 3]
        training.assert_same(training.served(sidecar.address), cast(model))


def test_bf16_parameters_are_refused(sidecar):
    model = layers().bfloat16()
    with pytest.raises(unstick.RefusedError, match="trained in bf16, but mode fp16"):
        unstick.attach(model, training.adam(model), address=sidecar.address, mode="fp16")


def test_separate_masters_inherit_the_mode_and_hear_of_overflow(sidecar):
    master, forward = torch.randn(9), torch.zeros(9, dtype=torch.float16)
    with unstick.Publisher(sidecar.address, mode="fp16") as publisher:
        publisher.publish({"w": master}, 0)

    def attached(forward):
        ranges = [unstick.MasterRange("w", (9,), master, forward)]
        return unstick.attach_masters(ranges, address=sidecar.address)

    with pytest.raises(unstick.RefusedError, match=r"forward float16, not .* mode is fp16"):
        attached(forward.bfloat16())
    with attached(forward) as bridge:
        master += 1
        bridge.update(1)
        expected = master.half()
        assert training.same(forward, expected)
        master[4] = 65520
        with pytest.raises(unstick.RefusedError, match=r"overflows fp16 .* at index 4"):
            bridge.update(2)
    assert training.same(training.served(sidecar.address)["w"], expected)
