"""Mismatch reports from an attached trainer, and the alarm with a real model."""

import signal
import warnings

import pytest
import torch

import unstick
from support import toy, training
from support.job import run_job

TOKENS = ([-1.0], [-2.0])


def lags(address):
    """For each version, how many tokens it has at each lag."""
    with unstick.Client(address) as client:
        return [
            {
                key.removeprefix("mismatch/").removesuffix("tokens").strip("/") or "lag_0": value
                for key, value in figures.items()
                if key.startswith("mismatch/") and key.endswith("tokens")
            }
            for figures in client.stats_range()
        ]


def five_steps(address):
    model = toy.fsdp2(toy.Toy())
    optimizer = training.adam(model)
    with unstick.attach(model, optimizer, address=address, publish_every=2, overlap=True) as bridge:
        assert bridge.stats() == {}
        with pytest.warns(unstick.UnstickWarning, match="has published no version"):
            assert not bridge.report_mismatch(*TOKENS, rollout_version=None)
        for step in range(5):
            sampled_with = bridge.wait_for_engines(0)
            assert bridge.forward_version == (None if step % 2 else sampled_with)
            for _ in range(2):
                model(toy.batch(step)).backward()
            assert bridge.report_mismatch(*TOKENS, rollout_version=sampled_with)
            optimizer.step()
            if training.rank() == 1:  # Alone, and after the step.
                assert bridge.report_mismatch(*TOKENS, rollout_version=1)
        training.barrier()
        assert bridge.alarms() == []
        return bridge.stats()["step"]


def test_the_bridge_knows_its_version_and_claims_no_lag_between_publishes(sidecar):
    assert run_job(2, five_steps, sidecar.address) == [4, 4]
    assert lags(sidecar.address) == [
        {"lag_0": 3, "lag_unknown": 3},
        {"lag_0": 2, "lag_1": 1, "lag_unknown": 3},
        {"lag_0": 2, "lag_2": 1},
    ]


def test_an_outage_costs_the_reports_and_one_warning(sidecar):
    master, forward = torch.full((4,), 0.02), torch.empty(4, dtype=torch.bfloat16)
    ranges = [unstick.MasterRange("w", (4,), master, forward)]
    with unstick.attach_masters(ranges, address=sidecar.address) as bridge:
        bridge.update(0)
        assert bridge.report_mismatch(*TOKENS, rollout_version=1)
        sidecar.stop(signal.SIGKILL)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                assert not bridge.report_mismatch(*TOKENS, rollout_version=1)
                assert bridge.stats() == {}
        assert ["without statistics" in str(one.message) for one in caught] == [True]
        with pytest.raises(unstick.RefusedError, match="temperature"):
            bridge.report_mismatch(*TOKENS, rollout_version=1, temperature=-1)
        sidecar.start()
        bridge.update(1)
        assert bridge.report_mismatch(*TOKENS, rollout_version=1)
    assert lags(sidecar.address) == [{"lag_0": 1}, {"lag_1": 1}]


def rollouts(address, fault):
    """The engine decodes token by token from a cache, with weights that are read back."""
    import transformers

    def llama():
        shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=99, num_hidden_layers=2, initializer_range=0.1, **shape
        )
        return transformers.LlamaForCausalLM(config)

    torch.manual_seed(0)
    model, engine = llama(), llama()
    for parameter in engine.parameters():
        parameter.data = parameter.data.bfloat16()
    if fault == "rotary table":
        engine.model.rotary_emb.inv_freq.neg_()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with (
        unstick.attach(model, optimizer, address=address, run=fault) as bridge,
        unstick.Subscriber(address, run=fault, name="engine") as subscriber,
    ):
        bridge.publish()
        for step in range(3):
            if step == 0 or fault != "stale":
                version = subscriber.load_into(engine.state_dict())
            with torch.no_grad():
                tokens, cache, sampled = torch.randint(99, (32, 1)), transformers.DynamicCache(), []
                for _ in range(8):
                    logits = engine(tokens[:, -1:], past_key_values=cache).logits[:, 0].float()
                    odds = (logits / (1 if fault == "temperature" else 0.8)).log_softmax(-1)
                    tokens = torch.cat([tokens, odds.exp().multinomial(1)], 1)
                    sampled.append(odds.gather(1, tokens[:, -1:]))
            logits = model(tokens[:, :-1]).logits.float() / 0.8
            scores = logits.log_softmax(-1).gather(2, tokens[:, 1:, None])[..., 0]
            assert bridge.alarms() == []
            bridge.report_mismatch(
                scores, torch.cat(sampled, 1), rollout_version=version, temperature=0.8
            )
            (scores * torch.randn(32, 1)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        k3 = max(value for key, value in bridge.stats().items() if key.endswith("/k3"))
        return [alarm.name for alarm in bridge.alarms()], k3 > 1e-2


def each_fault(address):
    return {f: rollouts(address, f) for f in ("none", "stale", "temperature", "rotary table")}


def test_right_weights_with_wrong_probabilities_raise_the_alarm(sidecar):
    (found,) = run_job(None, each_fault, sidecar.address)
    assert found == {
        "none": ([], False),
        "stale": ([], True),
        "temperature": (["policy_mismatch"], True),
        "rotary table": (["policy_mismatch"], True),
    }
