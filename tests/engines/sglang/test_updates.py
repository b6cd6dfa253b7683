"""Live updates of a real SGLang, through the plug-in and through a folder."""

import contextlib

import pytest

import unstick
from support.adapters import AdapterRun
from support.sglang_server import KEY, LOADER, traffic, versions
from support.sidecar import eventually


def test_it_takes_live_updates_and_answers_like_a_fresh_server(engine, run):
    added = run.add(engine)
    assert (added.kind, added.release, added.route, added.ranks) == ("sglang", "1.0.1", "plugin", 2)
    for version, step in enumerate((1, 2, 3, 1, 2), start=1):
        before = engine.label()
        with traffic(engine) as replies:
            eventually(lambda: len(replies) > 4)
            status = run.deliver(step)
            eventually(lambda label=str(version): versions(replies[-1]) == [label])
        # None was cut short, and none mixed two versions.
        assert {reply["finish_reason"]["type"] for reply in replies} == {"length"}
        assert {tuple(versions(reply)) for reply in replies} == {(before,), (str(version),)}
        # The prompt is the same each time, so a stale cache would show.
        assert engine.logprobs() == run.fresh()
        assert (status.verification, status.tensors_received) == ("read-back", 0)
        assert (status.tensors_read_back, status.loads) == (len(run.client.manifest()), version)
    assert status.last_fault is None
    assert "read-back" in run.sidecar.cli("status")


def test_an_adapter_is_refused_without_lora(engine, sidecar, model):
    with AdapterRun(sidecar, model) as run:
        run.publish(1)
        with pytest.raises(unstick.RefusedError, match="--enable-lora"):
            run.add(engine, api_key=KEY)


def update_during_a_request(engine, run, in_flight, tokens):
    run.add(engine, in_flight=in_flight)
    run.deliver(1)
    stream = engine.stream(tokens)
    next(stream)
    run.deliver(2)
    *_, last = stream
    assert engine.logprobs() == run.fresh()
    return last


def test_a_drained_request_finishes_on_the_old_version(engine, run):
    last = update_during_a_request(engine, run, "drain", 150)
    assert (last["completion_tokens"], versions(last)) == (150, ["1"])


def test_an_aborted_request_ends_early(engine, run):
    last = update_during_a_request(engine, run, "abort", 2000)
    assert last["finish_reason"]["type"] == "abort"


def test_a_kept_request_goes_on_with_the_new_version(engine, run):
    run.add(engine, in_flight="keep")
    run.deliver(1)
    with contextlib.closing(engine.stream(2000)) as stream:
        next(stream)
        run.deliver(2)
        later = next(reply for reply in stream if reply["weight_version"] == "2")
        engine.post("/abort_request", abort_all=True)
        *_, last = later, *stream
    assert versions(last) == ["1", "2"]
    assert last["num_retractions"] == 1  # So its context was computed again.


def test_checks_do_not_wait_for_a_running_request(engine, run):
    run.add(engine, verify_every=0.01)
    run.deliver(1)
    with contextlib.closing(engine.stream(2000)) as stream:
        next(stream)
        for _ in range(3):
            run.client.wait_for_engines()  # Each makes a check.
        engine.post("/abort_request", abort_all=True)
        *_, last = stream
    assert (last["finish_reason"]["type"], last["num_retractions"]) == ("abort", 0)


def test_released_weights_are_sent_again(engine, run):
    run.add(engine)
    run.deliver(1)
    engine.post("/release_memory_occupation")
    run.until(lambda status: status.state == "asleep")
    engine.post("/resume_memory_occupation")
    run.until(lambda status: (status.state, status.loads) == ("serving", 2))
    assert engine.logprobs() == run.fresh()

    # Too brief for the coordinator to be sure of seeing it.
    engine.post("/release_memory_occupation")
    engine.post("/resume_memory_occupation")
    run.until(lambda status: (status.state, status.loads) == ("serving", 3))
    assert engine.logprobs() == run.fresh()


def test_it_loads_while_only_its_weights_are_back(engine, run):
    run.add(engine)
    run.deliver(1)
    engine.post("/release_memory_occupation")
    version = run.publish(2)
    run.until(lambda status: status.state == "asleep")
    engine.post("/resume_memory_occupation", tags=["weights"])
    run.until(lambda status: status.serving == version)
    engine.post("/resume_memory_occupation")
    assert engine.logprobs() == run.fresh()


def test_a_restarted_server_catches_up(start, run):
    with start(*LOADER) as engine:
        run.add(engine)
        run.deliver(1)
        engine.kill()
        run.until(lambda status: status.state == "unreachable")
        engine.start()
        status = run.until(lambda status: (status.state, status.loads) == ("serving", 2))
        assert (status.verification, engine.label()) == ("read-back", "1")
        assert engine.logprobs() == run.fresh(ranks=1)


def test_a_stock_server_reloads_folders(stock, run, tmp_path):
    assert run.add(stock, folder=tmp_path).route == "folder"
    for version, step in enumerate((1, 2, 3), start=1):
        status = run.deliver(step)
        assert (status.verification, stock.label()) == ("unverified", str(version))
        assert stock.logprobs() == run.fresh()
