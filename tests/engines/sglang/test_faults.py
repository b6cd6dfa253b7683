"""What goes wrong in a real SGLang is noticed, and keeps it from serving."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import unstick
from support.sglang_server import KEY, LOADER


def failed(status):
    return status.state == "failed"


def test_a_flipped_bit_is_named_and_repaired(engine, run):
    run.add(engine, verify_every=0.2)
    run.deliver(1)
    engine.fault("flip model.layers.1.mlp.gate_up_proj.weight")
    status = run.until(lambda status: (status.state, status.loads) == ("serving", 2))
    assert "rank 1" in status.last_fault
    assert "model.layers.1.mlp.gate_proj.weight" in status.last_fault
    assert engine.logprobs() == run.fresh()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("fail", "the test broke this load"), ("ignore", "did not"), ("stuck cache", "/flush_cache")],
)
def test_a_failed_update_leaves_it_paused_until_one_succeeds(engine, run, fault, cause):
    run.add(engine, in_flight="keep")
    run.deliver(1)
    engine.fault(fault)
    run.publish(2)
    status = run.until(failed)
    assert cause in status.error
    assert (status.serving, engine.is_paused(), engine.label()) == (None, True, "1")
    with ThreadPoolExecutor() as pool:
        held = pool.submit(engine.generate, [9, 8, 7])
        version = run.publish(3)
        run.until(lambda status: failed(status) and f"version {version}" in status.error)
        assert not held.done()
        engine.fault()
        run.client.wait_for_engines(version)
        assert [span["version"] for span in held.result()["weight_versions"]] == [str(version)]
    assert engine.logprobs() == run.fresh()


def test_an_update_that_was_left_open_is_closed(engine, run):
    engine.post("/begin_weight_update")
    run.add(engine)
    assert run.deliver(1).last_fault is None
    assert engine.logprobs() == run.fresh()


def test_a_repacked_tensor_is_only_received_and_is_repacked_once(engine, run, tmp_path):
    engine.fault("repack")
    run.add(engine)
    run.deliver(1)
    status = run.deliver(2)
    assert status.verification == "received"
    assert status.received == ("model.layers.0.mlp.down_proj.weight",)
    updated = engine.logprobs()
    assert updated != run.fresh()

    run.client.remove_engine("engine")
    run.sidecar.cli("pull", tmp_path / "pulled")
    engine.post("/update_weights_from_disk", model_path=str(tmp_path / "pulled"))
    assert updated == engine.logprobs()


def test_unmatched_names_are_listed_before_any_write(engine, run):
    engine.post("/flush_cache")
    before = engine.logprobs()
    run.add(engine)
    run.publish(1, prefix="policy.")
    assert "policy.model.embed_tokens.weight" in run.until(failed).error
    engine.post("/flush_cache")
    assert (engine.is_paused(), engine.logprobs()) == (False, before)

    run.client.remove_engine("engine")
    run.add(engine, rename={r"^policy\.": ""})
    (status,) = run.client.wait_for_engines()
    assert status.verification == "read-back"


def test_requests_that_were_paused_by_another_cannot_drain(engine, run):
    run.add(engine)
    run.deliver(1)
    stream = engine.stream(2000)
    next(stream)
    engine.post("/pause_generation", mode="in_place")
    run.publish(2)
    assert "already paused with requests under way" in run.until(failed).error
    assert engine.is_paused()
    engine.post("/abort_request", abort_all=True)
    engine.post("/continue_generation")
    run.client.wait_for_engines()


def test_a_missing_loader_or_key_is_explained(stock, run):
    with pytest.raises(unstick.RefusedError, match=" ".join(LOADER)):
        run.add(stock, route="plugin")
    with pytest.raises(unstick.RefusedError, match="give the key of its --admin-api-key"):
        run.client.add_engine(stock.url, api_key=KEY + "?")
    assert run.client.engines() == []


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"key": None}, "start it with --admin-api-key"),
        ({"env": {"SGLANG_PLUGINS": "none"}}, "install the unstick package"),
    ],
)
def test_a_server_that_lacks_the_key_or_the_package_is_explained(start, run, options, advice):
    with start(*LOADER, **options) as server:
        with pytest.raises(unstick.RefusedError, match=advice):
            run.add(server, route="plugin")
        assert server.generate()["completion_tokens"] == 4


def test_a_drain_that_takes_too_long_is_explained(engine, run):
    stream = engine.stream(2000)
    next(stream)
    run.add(engine, timeout=1)
    run.publish(1)
    run.until(lambda status: "did not finish in time" in (status.last_fault or ""))
    engine.post("/abort_request", abort_all=True)
    *_, last = stream
    run.add(engine)  # A second is too short for a load on a busy machine.
    run.client.wait_for_engines()
    assert [span["version"] for span in last["weight_versions"]] == ["default"]
