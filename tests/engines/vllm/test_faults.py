"""The ways in which deliveries go wrong, on a real vLLM."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.sidecar import eventually
from support.vllm_run import versions_of
from support.vllm_server import PROMPT

KEY = "model.layers.1.self_attn.k_proj.weight"


def is_paused(server):
    return server.get("/is_paused")["is_paused"]


def checksums(server):
    return server.post("/weight_checker", {"action": "checksum"})["checksums"]


@pytest.mark.parametrize(("how", "reason"), [("ignore", KEY), ("fail", "scripted failure")])
def test_a_bad_load_leaves_it_paused_and_spoils_no_later_one(run, server, fresh, how, reason):
    run.add(server)
    run.deliver(1)
    rank = server.ranks - 1
    server.rpc("break_loading", how, KEY, rank)
    run.publish(2)
    engine = run.until(lambda engine: engine.error)
    assert f"rank {rank}: " in engine.error
    assert reason in engine.error
    assert engine.serving is None
    assert is_paused(server)

    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(server.complete)
        run.publish(3)
        run.until(lambda engine: "version 3" in (engine.error or ""))
        assert not waiting.done()
        server.rpc("break_loading", "mend", "", rank)
    assert versions_of(waiting.result()) == ["3"]
    assert waiting.result()["logprobs"]["top_logprobs"] == fresh(run, server.ranks)
    assert run.settle().verification == "read-back"


def test_other_names_are_listed_before_any_write_and_can_be_mapped(run, server, fresh):
    run.add(server, name="first")
    run.deliver(1)
    expected = fresh(run, server.ranks)
    run.deliver(2)
    run.client.remove_engine("first")
    before = checksums(server)

    with run.another("wrapped") as wrapped:
        wrapped.add(server)
        wrapped.publish_renamed(1, lambda name: name.replace("k_proj.", "k_proj.base_layer."))
        error = wrapped.until(lambda engine: engine.error).error
        assert "no place for 'model.layers.0.self_attn.k_proj.base_layer.bias'" in error
        assert "no tensor fills its 'model.layers.0.self_attn.qkv_proj.bias'" in error
        assert checksums(server) == before
        assert not is_paused(server)

        wrapped.client.remove_engine("rollout")
        wrapped.add(server, rename={r"\.base_layer": ""})
        assert wrapped.settle().verification == "read-back"
        assert server.logprobs() == expected


@pytest.mark.parametrize("seen_asleep", [True, False])
def test_weights_that_sleep_discarded_are_sent_again(run, server, fresh, seen_asleep):
    run.add(server)
    run.deliver(1)
    server.post("/sleep?level=2")
    if seen_asleep:
        run.until(lambda engine: engine.state == "asleep")
    server.post("/wake_up")
    engine = run.settle()
    assert (engine.serving, engine.loads, engine.verification) == (1, 2, "read-back")
    assert server.logprobs() == fresh(run, server.ranks)


def test_it_loads_between_waking_its_weights_and_its_cache(run, shared_server, fresh):
    server = shared_server(1)
    run.add(server)
    run.deliver(1)
    server.post("/sleep?level=2")
    run.until(lambda engine: engine.state == "asleep")
    server.post("/wake_up?tags=weights")
    try:
        assert run.deliver(2).serving == 2
        assert is_paused(server)
    finally:
        server.post("/wake_up?tags=kv_cache")
    assert server.logprobs() == fresh(run, 1)


@contextlib.contextmanager
def damaged_buffer(server):
    server.rpc("negate_buffer", "model.rotary_emb.inv_freq")
    try:
        yield
    finally:
        server.rpc("negate_buffer", "model.rotary_emb.inv_freq")


def report_rollouts(run, server, version):
    """Of 192 sampled tokens, with transformers in the trainer's place."""
    import transformers

    request = {"prompt": PROMPT, "n": 8, "max_tokens": 24, "temperature": 1, "ignore_eos": True}
    request |= {"logprobs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = server.post("/v1/completions", request)["choices"]
    tokens = torch.tensor([PROMPT + choice["token_ids"] for choice in choices])
    trainer = transformers.LlamaForCausalLM.from_pretrained(run.pull(version)).float()
    with torch.no_grad():
        logits = trainer(tokens).logits[:, len(PROMPT) - 1 : -1]
    run.client.report_mismatch(
        logits.log_softmax(-1).gather(-1, tokens[:, len(PROMPT) :, None])[..., 0],
        [choice["logprobs"]["token_logprobs"] for choice in choices],
        trainer_version=version,
        rollout_version=version,
    )
    return run.client.stats(version)


def test_a_damaged_buffer_raises_the_policy_mismatch_alarm_alone(run, shared_server):
    server = shared_server(1)
    run.add(server)
    run.deliver(1)
    assert report_rollouts(run, server, 1)["mismatch/k3"] < 1e-3
    for version in (2, 3, 4):
        assert run.client.alarms() == []
        assert run.deliver(version).verification == "read-back"
        with damaged_buffer(server):
            assert report_rollouts(run, server, version)["mismatch/k3"] > 1e-2
    assert [alarm.name for alarm in run.client.alarms()] == ["policy_mismatch"]


def test_a_damaged_buffer_changes_the_answers_and_not_the_digests(run, shared_server, fresh):
    server = shared_server(1)
    run.add(server, verify_every=0.001)
    run.deliver(1)
    with damaged_buffer(server):
        engine = run.settle()
        assert (engine.verification, engine.loads, engine.last_fault) == ("read-back", 1, None)
        assert server.logprobs() != fresh(run, 1)


def test_an_engine_that_starts_paused_serves_only_what_was_loaded(
    run, shared_server, start_vllm, fresh
):
    with ThreadPoolExecutor(1) as pool, start_vllm(env={"UNSTICK_START_PAUSED": "1"}) as mortal:
        assert is_paused(mortal)
        early = pool.submit(mortal.complete)
        run.add(mortal, name="mortal")
        run.add(shared_server(1), name="other")
        run.client.wait_for_engines(run.publish(1))
        assert versions_of(early.result()) == ["1"]

        # One of two dies in the middle of an update.
        mortal.rpc("break_loading", "die", KEY)
        run.publish(2)
        run.until(lambda engine: engine.serving == 2, "other")
        eventually(lambda: "EngineDeadError" in mortal.log.read_text())
        assert run.engine("mortal").serving is None
        mortal.kill()
        mortal.start()
        answer = mortal.complete()
        assert versions_of(answer) == ["2"]
        assert answer["logprobs"]["top_logprobs"] == fresh(run, 1)

        # With nobody to load it, it stays paused after a sleep that discards.
        run.client.remove_engine("mortal")
        for level in (1, 2):
            mortal.post(f"/sleep?level={level}")
            mortal.post("/wake_up")
            assert is_paused(mortal) == (level == 2)
        run.add(mortal, name="mortal")
        assert mortal.logprobs() == fresh(run, 1)

        # Loaded while its KV cache still sleeps.
        loads = run.until(lambda engine: engine.serving, "mortal").loads
        mortal.post("/sleep?level=2")
        run.until(lambda engine: engine.state == "asleep", "mortal")
        mortal.post("/wake_up?tags=weights")
        run.until(lambda engine: engine.loads > loads and engine.serving, "mortal")
        mortal.post("/wake_up?tags=kv_cache")
        assert not is_paused(mortal)
        assert mortal.logprobs() == fresh(run, 1)


def test_a_skip_that_a_reload_in_place_cannot_keep_is_refused_at_add(run, shared_server):
    run.publish(1)
    refusal = run.sidecar.fails("engines", "add", shared_server(1).url, "--skip", "model.norm")
    assert "VLLM_RELOAD_MODE=layerwise" in refusal
    assert run.client.engines() == []
