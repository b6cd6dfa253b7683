"""A real vLLM takes each version as an adapter, while it serves."""

import itertools
import json
import urllib.error

import pytest
import torch

import unstick
from support.adapters import LINEAR, NAME, AdapterRun, base_record, with_one_bit_flipped
from support.sidecar import eventually
from support.vllm_run import traffic, versions_of
from support.vllm_server import LOADS_ADAPTERS

FLAGS = "--enable-lora", "--max-lora-rank", 8, "--max-loras", 2
TENSORS = 2 * 7 * 2
_names = (f"fresh-{number}" for number in itertools.count())


@pytest.fixture(scope="module")
def _with_plugin(start_vllm):
    with start_vllm(*FLAGS, ranks=2, env=LOADS_ADAPTERS) as server:
        yield server


@pytest.fixture(scope="module")
def stock(start_vllm):
    with start_vllm(*FLAGS, ranks=2, env=LOADS_ADAPTERS | {"VLLM_PLUGINS": "host"}) as server:
        yield server


@pytest.fixture
def engine(_with_plugin):
    _with_plugin.post("/resume")
    return _with_plugin


@pytest.fixture
def run(sidecar, model):
    with AdapterRun(sidecar, model) as run:
        yield run


@pytest.fixture
def fresh(stock, tmp_path):
    """What vLLM's own loader makes of `unstick pull`, under a name that it has not seen."""

    def fresh(run, server=stock):
        name = next(_names)
        server.load_adapter(name, run.pull(tmp_path / name))
        return server.logprobs(model=name)

    return fresh


def test_live_updates_each_equal_a_fresh_load(run, engine, fresh):
    bare = engine.logprobs()
    run.add(engine)
    run.deliver(0)
    expected = {"1": fresh(run)}
    with traffic(engine, model=NAME) as answers:
        for step in range(1, 4):
            status, label = run.deliver(step), str(step + 1)
            assert (status.verification, status.tensors_read_back) == ("read-back", TENSORS)
            expected[label] = fresh(run)
            eventually(lambda label=label: answers and versions_of(answers[-1]) == [label])
    # None failed, and each ran on one version. They all share a cached prefix.
    for answer in answers:
        (version,) = versions_of(answer)
        assert answer["logprobs"]["top_logprobs"] == expected[version]
    assert len(set(map(json.dumps, [bare, *expected.values()]))) == 5
    assert engine.logprobs() == bare
    assert run.until(bool).last_fault is None


def test_each_module_is_scaled_as_peft_says(sidecar, model, engine, fresh):
    options = {"use_rslora": True, "alpha_pattern": {"v_proj": 11}}
    with AdapterRun(sidecar, model, targets=("v_proj", "up_proj"), **options) as run:
        run.add(engine)
        assert run.deliver(1).verification == "read-back"
        assert engine.logprobs(model=NAME) == fresh(run)


def test_it_comes_back_from_an_eviction_to_another_slot(run, engine, fresh):
    run.add(engine, verify_every=0.01)
    run.deliver(1)
    expected, slot = fresh(run), engine.rpc("newest_adapter_slot")
    for _ in range(2):
        fresh(run, engine)
    run.client.wait_for_engines()  # Each makes a check.
    assert engine.logprobs(model=NAME) == expected
    assert engine.rpc("newest_adapter_slot") != slot
    (status,) = run.client.wait_for_engines()
    assert (status.loads, status.last_fault) == (1, None)


def test_an_adapter_that_is_spoilt_unloaded_or_replaced_is_repaired(run, engine, fresh, tmp_path):
    run.add(engine, verify_every=0.1)
    run.deliver(1)
    older = run.pull(tmp_path / "older")
    run.deliver(2)
    expected = fresh(run)
    faults = {
        "down_proj.lora_B.weight": lambda: engine.rpc(
            "flip_adapter_bit", "model.layers.1.mlp.down_proj", 1
        ),
        "has been unloaded": lambda: engine.post("/v1/unload_lora_adapter", {"lora_name": NAME}),
        "": lambda: engine.load_adapter(NAME, older, load_inplace=True),
    }
    for loads, (fault, cause) in enumerate(faults.items(), start=3):
        cause()
        assert fault in run.until(lambda status, n=loads: status.loads == n).last_fault
        assert engine.logprobs(model=NAME) == expected


@pytest.mark.parametrize(
    ("parameter", "tensor"),
    [("mlp.gate_up_proj.base_layer", "mlp.up_proj"), ("input_layernorm", "input_layernorm")],
    ids=["a slice", "a replica"],
)
def test_a_base_that_changes_stops_the_engine(run, engine, parameter, tensor):
    run.add(engine, verify_every=0)
    run.deliver(1)
    flip = "flip_bit", f"model.layers.1.{parameter}.weight", -1, 1
    engine.rpc(*flip)
    try:
        version = run.publish(2)
        status = run.until(lambda status: "is not the trainer's" in (status.error or ""))
        assert f"tensor 'model.layers.1.{tensor}.weight' differs" in status.error
        assert status.serving is None
        assert engine.get("/is_paused")["is_paused"]
    finally:
        engine.rpc(*flip)
    assert run.client.wait_for_engines(version, timeout=60)[0].verification == "read-back"


def without(name):
    return lambda base: base_record({n: tensor for n, tensor in base.items() if n != name})


NORM, ROWS = "model.norm.weight", "model.layers.0.mlp.down_proj.weight"
REFUSALS = {
    **{
        f"tensor '{name}' differs": {"record": with_one_bit_flipped(name)}
        for name in (
            NORM,
            ROWS,
            "model.embed_tokens.weight",
            "model.layers.1.self_attn.k_proj.bias",
        )
    },
    "no tensor 'model.layers.2.input_layernorm.weight'": {
        "record": lambda base: base_record(
            base | {"model.layers.2.input_layernorm.weight": base[NORM]}
        )
    },
    f"nothing for its '{NORM}'": {"record": without(NORM)},
    "ignore the adapter's .*embed_tokens.*--enable-lora-embedding-modules": {
        "targets": (*LINEAR, "embed_tokens")
    },
    "--max-lora-rank of 9": {"r": 9},
    "init_lora_weights='pissa'": {"init_lora_weights": "pissa"},
    "--served-model-name": {"name": "policy"},
}


@pytest.mark.parametrize("refusal", REFUSALS)
def test_a_refusal_names_its_cause_and_writes_nothing(run, engine, serve, model, refusal):
    run.add(engine)
    run.deliver(1)
    run.client.remove_engine("engine")
    before = engine.logprobs(model=NAME)
    with AdapterRun(serve(), model, **REFUSALS[refusal]) as other:
        other.publish(2)
        with pytest.raises(unstick.RefusedError, match=refusal):
            other.add(engine)
    engine.post("/reset_prefix_cache")
    assert engine.logprobs(model=NAME) == before


def test_an_engine_that_came_first_never_gets_a_name_for_a_refused_run(sidecar, model, engine):
    stray = {"base_model.model.model.layers.2.mlp.up_proj.lora_A.weight": torch.ones(4, 128)}
    stray["base_model.model.model.layers.2.mlp.up_proj.lora_B.weight"] = torch.ones(192, 4)
    with AdapterRun(sidecar, model, name="refused") as run:
        run.add(engine)
        run.publish(1, **stray)
        status = run.until(lambda status: status.state == "failed")
        assert "would ignore the adapter's 'base_model.model.model.layers.2" in status.error
        assert status.serving is None
    with pytest.raises(urllib.error.HTTPError, match="does not exist"):
        engine.complete(model="refused")


BASES = {
    "widened": (lambda base: base_record({n: one.float() for n, one in base.items()}), (), None),
    "not recorded": (None, (), "the base, of which the run has no digests"),
    "quantized": (
        lambda base: base_record({NORM: base[NORM]}, quantized=True),
        (),
        "the base's quantized tensors",
    ),
    "skipped": (with_one_bit_flipped(NORM), [r"^model\.norm"], f"the base's {NORM}"),
}


@pytest.mark.parametrize("case", BASES)
def test_what_was_not_compared_of_the_base_is_shown(sidecar, model, engine, case):
    record, skip, unknown = BASES[case]
    with AdapterRun(sidecar, model, record=record) as run:
        run.add(engine, skip=skip)
        status = run.deliver(1)
    assert status.verification == ("received" if unknown else "read-back")
    assert list(status.received) == ([unknown] if unknown else [])


def test_a_stock_server_takes_folders(run, stock, fresh, tmp_path):
    assert run.add(stock, folder=tmp_path / "versions", keep_last=1).route == "folder"
    run.deliver(1)
    with traffic(stock, model=NAME):
        for step in (2, 3):
            assert run.deliver(step).verification == "unverified"
            assert stock.logprobs(model=NAME) == fresh(run)
