"""`observe` changes no bit of training, and tells what the run's own cast loses."""

import math

import pytest
import torch

import unstick
from support import toy, training
from support.job import run_job
from unstick.trainer import sample
from unstick.trainer.pieces import Piece

WRAPS = {
    "one process": (None, toy.plain),
    "DDP": (2, toy.ddp),
    "FSDP1": (3, toy.fsdp1),
    "FSDP2": (3, toy.fsdp2),
    "FSDP2 over tensor parallelism": (2, toy.fsdp2_over_tp),
}


def with_and_without(address, case):
    sample.SIZE = 500
    ends = []
    for observed in (False, True):
        model = WRAPS[case][1](toy.Toy())
        optimizer = training.adam(model)
        watcher = observed and unstick.observe(model, optimizer, address=address)
        for step in range(3):
            training.train(model, optimizer, step)
        ends.append(training.gathered(model))
    training.assert_same(*ends)
    assert (watcher.version, watcher.version.step, watcher.stats()["step"]) == (4, 3, 3)
    assert watcher.report_mismatch([[-1.0, -2.0]], [[-1.0, -2.5]], rollout_version=3)
    watcher.close()

    parameters = {name: ends[1][name] for name, _ in toy.Toy().named_parameters()}
    parameters["head.weight"] = parameters.pop("embed.weight")
    every = math.ceil(sum(p.numel() for p in parameters.values()) / 500)
    training.assert_same(
        training.served(address, "observed"),
        {
            n: p.take(sample.indices_of(n, p.numel(), every)[:, None]).bfloat16()
            for n, p in parameters.items()
        },
    )


@pytest.mark.parametrize("case", WRAPS)
def test_training_ends_with_the_same_bits_and_only_the_sample_moves(case, sidecar):
    ranks = WRAPS[case][0]
    run_job(ranks, with_and_without, sidecar.address, case)
    with unstick.Client(sidecar.address, run="observed") as client:
        figures = client.stats()
    assert (figures["mismatch/version"], figures["mismatch/sequences"]) == (3, ranks or 1)


def test_any_piece_finds_its_own_part_of_the_sample():
    torch.manual_seed(0)
    whole = torch.randn(5, 7, 6)
    indices = sample.indices_of("w", whole.numel(), 3)
    assert len(set(indices.tolist())) == 70
    pieces = [
        Piece(("w",), whole.shape, whole[1:4, 2:, :3], offset=(1, 2, 0)),
        Piece(("w",), whole.shape, whole.view(-1)[17:101], start=17),
    ]
    for piece in pieces:
        mask, local = sample.held_by(piece, indices)
        assert torch.equal(mask, torch.isin(whole.take(indices), piece.master))
        assert torch.equal(piece.master.take(local), whole.take(indices[mask]))


def alarms_after(sidecar, steps, rate, dtype=torch.float32, **options):
    torch.manual_seed(0)
    model = torch.nn.Linear(700, 700, bias=False)
    model.weight.data = (0.02 * torch.randn(700, 700)).bfloat16().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0)
    direction = torch.randn(700, 700, dtype=dtype)
    with unstick.observe(model, optimizer, address=sidecar.address, **options) as watcher:
        for _ in range(steps):
            model.weight.grad = direction
            optimizer.step()
        assert model.weight.dtype == dtype
        assert watcher.stats()["model/sampled"] == 700 * 700 / 2
        return [alarm.name for alarm in watcher.alarms()]


def test_a_stuck_cast_and_bf16_masters_are_flagged_and_a_healthy_run_is_not(sidecar):
    assert alarms_after(sidecar, 5, 1e-6, run="stuck") == ["updates_sticking"]
    assert alarms_after(sidecar, 5, 1e-3, run="healthy") == []
    assert alarms_after(sidecar, 5, 5e-6, run="half", mode="fp16") == []
    assert alarms_after(sidecar, 60, 1e-5, torch.bfloat16, run="bare") == ["masters_bf16"]


def with_lora(address):
    import peft

    delivered = {}
    for form in ("adapter", "merged"):
        torch.manual_seed(0)
        base = torch.nn.Sequential(torch.nn.Linear(200, 300, dtype=torch.bfloat16))
        model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["0"]))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
        with unstick.observe(model, optimizer, address=address, run=form, lora=form) as watcher:
            for _ in range(4):
                model(torch.ones(1, 200).bfloat16()).sum().backward()
                optimizer.step()
            delivered[form] = watcher.stats()["model/update_delivered"]
    merged = (base[0].weight.float() + base[0].get_delta_weight("default")).bfloat16()
    assert (training.served(address, "merged")["0.weight"] != merged.view(-1, 1)).sum() < 5
    return delivered


def test_a_lora_is_judged_in_the_form_that_engines_get(sidecar):
    (delivered,) = run_job(None, with_lora, sidecar.address)
    assert delivered["merged"] < 0.5 < delivered["adapter"]


def test_neither_a_dead_sidecar_nor_a_nan_ends_training(sidecar):
    model = toy.Toy()
    optimizer = training.adam(model)
    with unstick.observe(model, optimizer, address=sidecar.address) as watcher:
        sound = model.blocks[0].gain.detach().clone()
        model.blocks[0].gain.data.fill_(math.nan)
        optimizer.step()
        with pytest.warns(unstick.UnstickWarning, match="goes on unobserved.*gain"):
            assert watcher.forward_version is None
        model.blocks[0].gain.data.copy_(sound)
        training.train(model, optimizer)
        assert watcher.version.step == 2
        sidecar.stop()
        training.train(model, optimizer)
        with pytest.warns(unstick.UnstickWarning, match="goes on unobserved"):
            training.train(model, optimizer)
        assert watcher.stats() == {}


def test_it_never_overwrites_a_run_of_real_weights(sidecar):
    model = toy.Toy()
    optimizer = training.adam(model)
    with unstick.attach(model, optimizer, address=sidecar.address) as bridge:
        version = bridge.publish()
        with pytest.raises(unstick.RefusedError, match="attached already"):
            unstick.observe(model, optimizer, address=sidecar.address)
    with pytest.raises(unstick.RefusedError, match="default"):
        unstick.observe(model, optimizer, address=sidecar.address, run="default")
    with unstick.Client(sidecar.address) as client:
        assert client.status().current.digest == version.digest
