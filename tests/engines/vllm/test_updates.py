"""A real vLLM takes versions through the plug-in, while it serves."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.sidecar import eventually
from support.vllm_run import traffic, versions_of

TENSORS = 28


def test_five_live_updates_each_equal_a_fresh_server(run, server, fresh):
    expected = {}
    run.add(server)
    run.deliver(0)
    expected["1"] = server.logprobs()
    with traffic(server) as answers:
        for step in range(1, 6):
            engine = run.deliver(step)
            version = step + 1
            assert (engine.state, engine.serving, engine.route) == ("serving", version, "plugin")
            assert (engine.verification, engine.tensors_read_back) == ("read-back", TENSORS)
            status = run.sidecar.run_status()
            ranks = [(one["held"], one["verification"]) for one in status["subscribers"]]
            assert ranks.count((version, "read-back")) == server.ranks
            answer = server.complete()
            assert versions_of(answer) == [str(version)]
            expected[str(version)] = answer["logprobs"]["top_logprobs"]
            eventually(lambda v=version: versions_of(answers[-1]) == [str(v)] if answers else False)
            run.pull(version)

    # Every request ran on one version, and says which. They all share a cached prefix.
    for answer in answers:
        (version,) = versions_of(answer)
        assert answer["logprobs"]["top_logprobs"] == expected[version]
    assert len(set(map(json.dumps, expected.values()))) == 6
    for version in range(2, 7):
        assert expected[str(version)] == fresh(run, server.ranks, version)
    assert run.engine().last_fault is None


def test_one_flipped_bit_is_named_and_repaired(run, server, fresh):
    run.add(server, verify_every=0.1)
    run.deliver(1)
    rank = server.ranks - 1
    # The last element of the fused parameter, far from any spot check.
    server.rpc("flip_bit", "model.layers.1.self_attn.qkv_proj.weight", -1, rank)
    fault = run.until(lambda engine: engine.last_fault).last_fault
    assert f"rank {rank}: " in fault
    assert "tensor 'model.layers.1.self_attn.v_proj.weight'" in fault
    repaired = run.until(lambda engine: engine.loads == 2 and engine.serving)
    assert repaired.verification == "read-back"
    assert "model.layers.1.self_attn.v_proj.weight" in run.sidecar.cli("engines", "list")
    assert server.logprobs() == fresh(run, server.ranks)


def test_the_prefix_cache_would_be_stale_without_the_coordinator(run, server, fresh):
    """So the tests above do depend on its being dropped."""
    run.add(server)
    run.deliver(1)
    server.logprobs()
    run.client.remove_engine("rollout")
    order = {"action": "load", "address": run.sidecar.address, "version": run.publish(2)}
    assert not any(reply["error"] for reply in server.rpc("unstick", json.dumps(order)))
    assert server.logprobs() != fresh(run, server.ranks)
    run.add(server)
    run.settle()
    assert server.logprobs() == fresh(run, server.ranks)


@pytest.mark.parametrize("in_flight", ["abort", "keep"])
def test_a_request_in_flight_ends_or_names_both_versions(run, shared_server, in_flight):
    server = shared_server(1)
    run.add(server, in_flight=in_flight)
    run.deliver(1)
    server.rpc("slow_down", 0.2)
    with ThreadPoolExecutor(1) as pool:
        try:
            asking = pool.submit(server.complete, max_tokens=150)
            eventually(lambda: server.rpc("count_slow_steps")[0]["steps"] > 2)
            run.deliver(2)
        finally:
            server.rpc("slow_down", 0)
    answer = asking.result()
    if in_flight == "abort":
        assert answer["finish_reason"] == "abort"
        assert "2" not in versions_of(answer)
    else:
        first, second = answer["weight_versions"]
        assert (first["version"], first["start"]) == ("1", 0)
        assert (second["version"], second["start"], second["end"]) == ("2", first["end"], 150)
