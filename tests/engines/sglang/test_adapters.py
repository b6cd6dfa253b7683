"""A real SGLang takes each version as an adapter, while it serves."""

import contextlib
import itertools
import json

import pytest

import unstick
from support.adapters import LINEAR, NAME, AdapterRun, with_one_bit_flipped
from support.sglang_server import KEY, LOADER, traffic, versions
from support.sidecar import eventually

FLAGS = "--enable-lora", "--max-lora-rank", 8, "--lora-backend", "torch_native"
_names = (f"fresh-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def _with_adapters(start):
    with start(*LOADER, *FLAGS, "--lora-target-modules", *LINEAR, ranks=2) as server:
        yield server


@pytest.fixture
def engine(_with_adapters):
    _with_adapters.post("/continue_generation")
    return _with_adapters


@pytest.fixture
def run(sidecar, model):
    with AdapterRun(sidecar, model) as run:
        yield run


@pytest.fixture
def fresh(engine, tmp_path):
    """What SGLang's own loader makes of `unstick pull`, under a name that it has not seen."""

    def fresh(run):
        name = next(_names)
        engine.post("/load_lora_adapter", lora_name=name, lora_path=str(run.pull(tmp_path / name)))
        return engine.logprobs(lora_path=name)

    return fresh


def test_live_updates_each_equal_a_fresh_load(run, engine, fresh):
    answers = [engine.logprobs()]
    run.add(engine, api_key=KEY)
    run.deliver(0)
    for step in range(1, 4):
        with traffic(engine, lora_path=NAME) as replies:
            eventually(lambda: len(replies) > 4)
            status = run.deliver(step)
            eventually(lambda label=str(step + 1): versions(replies[-1]) == [label])
        # None failed or was cut short, and none mixed two versions.
        assert {reply["finish_reason"]["type"] for reply in replies} == {"length"}
        assert {tuple(versions(reply)) for reply in replies} == {(str(step),), (str(step + 1),)}
        assert (status.verification, status.tensors_read_back) == ("read-back", 2 * 7 * 2)
        # The prompt is the same each time, so a stale cache would show.
        answers.append(engine.logprobs(lora_path=NAME))
        assert answers[-1] == fresh(run)
    assert len(set(map(json.dumps, answers))) == 4
    assert engine.logprobs() == answers[0]
    assert status.last_fault is None


def test_a_kept_request_goes_on_with_the_new_adapter(sidecar, model, engine, fresh):
    with AdapterRun(sidecar, model, targets=("q_proj", "v_proj")) as run:
        run.add(engine, api_key=KEY, in_flight="keep")
        run.deliver(1)
        with contextlib.closing(engine.stream(2000, lora_path=NAME)) as stream:
            next(stream)
            assert run.deliver(2).verification == "read-back"
            later = next(reply for reply in stream if reply["weight_version"] == "2")
            engine.post("/abort_request", abort_all=True)
            *_, last = later, *stream
        assert (versions(last), last["num_retractions"]) == (["1", "2"], 1)
        assert engine.logprobs(lora_path=NAME) == fresh(run)


def test_an_adapter_that_is_unloaded_comes_back(run, engine, fresh):
    run.add(engine, api_key=KEY)
    run.deliver(1)
    engine.post("/unload_lora_adapter", lora_name=NAME)
    assert run.until(lambda status: status.loads == 2).last_fault
    assert engine.logprobs(lora_path=NAME) == fresh(run)


ROWS = "model.layers.1.self_attn.v_proj.weight"
REFUSALS = {
    f"tensor '{ROWS}' differs": {"record": with_one_bit_flipped(ROWS)},
    "ignore the adapter's .*embed_tokens.*--lora-target-modules": {
        "targets": (*LINEAR, "embed_tokens")
    },
    "ignore the adapter's .*up_proj": {"targets": ("up_proj", "o_proj")},
    "refuses the adapter.*v_proj": {"targets": ("q_proj",)},
    "--max-lora-rank of 9": {"r": 9},
    "ignore the adapter's use_rslora": {"use_rslora": True},
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refusal_names_its_cause_and_writes_nothing(run, engine, serve, model, refusal):
    run.add(engine, api_key=KEY)
    run.deliver(1)
    run.client.remove_engine("engine")
    before = engine.logprobs(lora_path=NAME)
    with AdapterRun(serve(), model, **REFUSALS[refusal]) as other:
        other.publish(2)
        with pytest.raises(unstick.RefusedError, match=refusal):
            other.add(engine, api_key=KEY)
    engine.post("/flush_cache")
    assert engine.logprobs(lora_path=NAME) == before


def test_the_other_routes_are_refused(run, engine, tmp_path):
    run.publish(1)
    with pytest.raises(unstick.RefusedError, match="cannot replace an adapter from a folder"):
        run.add(engine, api_key=KEY, folder=tmp_path)
    with pytest.raises(unstick.RefusedError, match="NCCL route cannot carry an adapter"):
        run.add(engine, api_key=KEY, route="nccl")
