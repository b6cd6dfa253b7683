"""What either Publisher does with a real sidecar."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstick
from support import contract
from support.weights import BF16, chunk, fetch, masters, same

W = masters(60, 150)


def test_strides_ties_and_kept_tensors_give_the_contracts_bits(client, sidecar, transport):
    tensors = {"head": W.T, "w": W.T, "gate": masters(5), "empty": masters(0, 3)}
    with client.Publisher(sidecar.address, transport=transport, seed=3, keep=["gate"]) as trainer:
        for step in (7, 8):
            version = trainer.publish(tensors, step)
            served = fetch(sidecar)
            assert (version.step, version.tensors) == (step, 3)
            assert same(served["w"], contract.stochastic(W.T, "w", seed=3, tick=step))
            assert same(served["head"], served["w"])
            assert same(served["gate"], tensors["gate"])


def test_a_refused_step_changes_nothing_and_can_be_retried(client, sidecar, transport):
    bad = W.copy()
    bad[41, 7] = np.inf
    beyond = unstick.Shard(W, W.shape, offset=(1, 0))
    with client.Publisher(sidecar.address, transport=transport) as trainer:
        trainer.publish({"w": W}, 1)
        for tensor, cause in [(bad, r"infinity at .*\[41, 7\]"), (beyond, "not fit"), (W.T, "60")]:
            with pytest.raises(unstick.RefusedError, match=cause):
                trainer.publish({"w": tensor}, 2)
        assert same(fetch(sidecar)["w"], contract.stochastic(W, "w", tick=1))
        assert trainer.publish({"w": W}, 2) == trainer.publish({"w": W}, 2) == 2


def test_afresh_applies_once_and_only_when_it_commits(client, sidecar):
    with client.Publisher(sidecar.address, seed=3) as trainer:
        trainer.publish({"old": masters(4)}, 1)
    with client.Publisher(sidecar.address, afresh=True) as trainer:
        with pytest.raises(unstick.RefusedError, match="NaN"):
            trainer.publish({"new": masters(9000) * np.nan}, 1)
        assert list(fetch(sidecar)) == ["old"]
        assert trainer.publish({"new": masters(9)}, 1).seed == 0
        with pytest.raises(unstick.RefusedError, match="'newer' is new"):
            trainer.publish({"newer": masters(9)}, 2)


def test_the_launch_is_named_by_the_caller_then_the_environment_then_torchrun(
    client, sidecar, monkeypatch
):
    """Its other rank is in Python, and the two meet only if their launch has one name."""

    def meet(name, step, **options):
        options |= {"world_size": 2, "timeout": 10}
        with (
            client.Publisher(sidecar.address, **options) as first,
            unstick.Publisher(sidecar.address, rank=1, **options | {"launch": name}) as second,
            ThreadPoolExecutor() as pool,
        ):
            other = pool.submit(second.publish, {"w": chunk(W, 1, 2)}, step)
            assert first.publish({"w": chunk(W, 0, 2)}, step) == other.result() == step
        assert same(fetch(sidecar)["w"], contract.stochastic(W, "w", tick=step))

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "rendezvous")
    meet("rendezvous", 1)
    monkeypatch.setenv("UNSTICK_LAUNCH", "environment")
    meet("environment", 2)
    meet("given", 3, launch="given")


def test_a_rank_that_cannot_publish_tells_the_others_why(client, sidecar):
    with (
        client.Publisher(sidecar.address, world_size=2) as first,
        unstick.Publisher(sidecar.address, rank=1, world_size=2) as second,
        ThreadPoolExecutor() as pool,
    ):
        other = pool.submit(second.publish, {"w": W}, 1)
        with pytest.raises(unstick.RefusedError, match="not fit"):
            first.publish({"w": unstick.Shard(W, W.shape, offset=(1, 0))}, 1)
        with pytest.raises(unstick.RefusedError, match=r"rank 0.*not fit"):
            other.result()


def test_an_fp16_run_fills_only_fp16_tensors(client, sidecar):
    served = np.zeros(3, np.float16)
    with (
        client.Publisher(sidecar.address, mode="fp16") as trainer,
        client.Subscriber(sidecar.address) as engine,
    ):
        trainer.publish({"w": np.array([1 + 2**-10, -65519.996, 2**-24], np.float32)}, 1)
        with pytest.raises(unstick.RefusedError, match=r"served as float16 \[3\], not bfloat16"):
            engine.load_into({"w": np.zeros(3, BF16)})
        engine.load_into({"w": served})
    assert served.view(np.uint16).tolist() == [0x3C01, 0xFBFF, 0x0001]


def test_the_sidecars_warnings_reach_the_caller(client, sidecar):
    with (
        client.Publisher(sidecar.address, keep=["gate"]) as trainer,
        pytest.warns(unstick.UnstickWarning, match="'gate' matches no tensor"),
    ):
        trainer.publish({"w": W}, 1)


def test_weights_that_outgrow_fp8_earn_one_warning(client, sidecar):
    name, weight = "model.layers.0.mlp.up_proj.weight", masters(128, 128)
    with client.Publisher(sidecar.address, format="fp8") as trainer:
        assert trainer.publish({name: weight}, 1).counts.saturated == 0
        weight[0, :3] = 4
        with pytest.warns(unstick.UnstickWarning, match="too large for their fp8 exponents"):
            trainer.publish({name: weight}, 2)
        assert trainer.publish({name: weight}, 3).counts.saturated == 3
