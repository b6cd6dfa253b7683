"""The nccl route into a real vLLM without the plug-in. Its own receiver runs on the double."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

import unstick
from support import gpu
from support.sidecar import Sidecar, eventually
from support.vllm_run import Run, traffic, versions_of
from support.vllm_server import masters

DOWN = "model.layers.1.mlp.down_proj.weight"
TENSORS = 28


def start(start_vllm, folder, ranks):
    if not gpu.LIBRARY.exists():
        pytest.skip("the GPU double is built only with the CUDA toolkit and nccl.h")
    return start_vllm(
        *("--weight-transfer-config", '{"backend":"nccl"}'),
        *("--worker-extension-cls", "support.stock_vllm.Extension"),
        *("--middleware", "support.stock_vllm.disguise"),
        folder=folder,
        ranks=ranks,
        env={
            "VLLM_PLUGINS": "host",
            "VLLM_NCCL_SO_PATH": str(gpu.LIBRARY),
        }
        | ({"GPU_DOUBLE_ENGINE_GPU": "0"} if ranks == 1 else {}),
    )


def noted(server):
    server.fresh = server.logprobs()
    server.get("/server_info")  # The first answer is slower than some tests' timeouts.
    return server


@pytest.fixture(scope="module")
def step_one(model, tmp_path_factory):
    """Servers start from it, so what they first answer is what an update to step 1 must give."""
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as short,
        Sidecar(Path(short)) as sidecar,
        Run(sidecar, model, tmp_path_factory.mktemp("pulled")) as run,
    ):
        return run.pull(run.publish(1))


@pytest.fixture(scope="module")
def one_rank(start_vllm, step_one):
    with start(start_vllm, step_one, 1) as server:
        yield noted(server)


@pytest.fixture(scope="module")
def two_ranks(start_vllm, step_one):
    with start(start_vllm, step_one, 2) as server:
        yield noted(server)


@pytest.fixture(params=["one_rank", "two_ranks"])
def server(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def sidecar(double, serve):
    return serve("--device", "cuda:1")


def failure(run):
    return run.until(lambda engine: engine.state == "failed")


def assert_read_back(engine, version):
    assert (engine.state, engine.serving) == ("serving", version.number)
    assert (engine.route, engine.verification) == ("nccl", "read-back")
    assert (engine.tensors_read_back, engine.tensors_received) == (TENSORS, 0)


def test_live_updates_equal_a_fresh_server(server, run):
    run.add(server)
    run.deliver(0)
    assert server.logprobs() != server.fresh
    (link,) = run.sidecar.children()
    with traffic(server) as answers:
        for step in (2, 1):
            version = run.publish(step)
            assert_read_back(run.settle(version), version)
            label = [str(version.number)]
            eventually(lambda label=label: answers and versions_of(answers[-1]) == label)
    assert server.logprobs() == server.fresh
    # Under one lease, once to be hashed and once to be sent.
    (of_link,) = run.client.status().subscribers
    assert version.bytes * 1.5 < of_link.bytes_delivered < version.bytes * 2.5
    assert server.rpc("rendezvous") == ["id"] * server.ranks
    assert run.sidecar.children() == [link]
    assert len(gpu.allocations(link)) == 1  # The kernels' table, and no staging.

    run.client.remove_engine("rollout")
    assert run.sidecar.children() == []


def test_a_release_with_only_a_store_and_no_checker(server, run):
    server.post("/disguise", {"release": "0.28.0"})
    try:
        run.add(server)
        run.deliver(2)
        assert server.logprobs() != server.fresh
        version = run.publish(1)
        engine = run.settle(version)
    finally:
        server.post("/disguise")
    assert (engine.serving, engine.verification) == (version.number, "unverified")
    assert server.rpc("rendezvous") == ["store"] * server.ranks
    assert server.logprobs() == server.fresh


def test_a_model_of_several_batches(start_vllm, sidecar, model, tmp_path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(model).to_dict()
    sizes = {key: value for key, value in config.items() if key.endswith(("_size", "_heads"))}
    config = transformers.Qwen3Config(**sizes, num_hidden_layers=7, head_dim=32)
    folder = tmp_path / "qwen"
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    for file in model.glob("tokenizer*"):
        (folder / file.name).symlink_to(file)
    with (
        start(start_vllm, folder, 1) as server,
        Run(sidecar, folder, tmp_path) as run,
    ):
        run.add(server)
        engine = run.deliver(0)
    # The run ties the head, and this engine keeps it apart.
    assert (engine.verification, engine.tensors_read_back) == ("read-back", 7 * 11 + 2)


def test_a_flipped_bit_is_named_and_mended(server, run):
    run.add(server, verify_every=0.5)
    version = run.publish(1)
    run.settle(version)
    server.rpc("flip_bit", DOWN, 77, server.ranks - 1)
    engine = run.until(lambda engine: engine.loads == 2 and engine.state == "serving")
    assert f"'{DOWN}'" in engine.last_fault
    assert f"tp{server.ranks - 1}" in engine.last_fault
    assert_read_back(engine, version)


def test_a_bit_flipped_on_the_way_is_named_and_sent_again(one_rank, run, double):
    run.add(one_rank)
    run.deliver(0)
    double.script("ncclBroadcast", "corrupt")  # Of the first tensor, which is the tie.
    version = run.publish(1)
    engine = run.settle(version)
    assert "wrong bits for 'model.embed_tokens.weight'" in engine.last_fault
    assert_read_back(engine, version)


def test_success_without_loading_fails_at_every_retry(one_rank, run):
    """The embedding has no like in another layer, so only an earlier load shows what is right."""
    name = "model.embed_tokens.weight"
    run.add(one_rank)
    run.deliver(0)
    one_rank.rpc("freeze", name)
    try:
        run.publish(1)
        assert f"wrong bits for '{name}'" in failure(run).error
        run.publish(2)
        engine = run.until(lambda engine: "version 3" in engine.error or engine.serving == 3)
        assert f"wrong bits for '{name}'" in engine.error
        assert one_rank.get("/is_paused") == {"is_paused": True}
    finally:
        one_rank.rpc("mend")
    version = run.publish(3)
    assert_read_back(run.settle(version), version)


def test_a_parameter_that_is_repacked_counts_as_received(one_rank, run):
    layers = [f"model.layers.{layer}.mlp.down_proj" for layer in (0, 1)]
    one_rank.rpc("repack", "down_proj")
    try:
        run.add(one_rank)
        run.deliver(0)
        engine = run.deliver(1)
    finally:
        one_rank.rpc("mend")
    assert (engine.verification, engine.tensors_read_back) == ("received", TENSORS - 2)
    assert list(engine.received) == [f"{layer}.weight" for layer in layers]


def test_names_that_fit_nowhere_are_listed_before_any_write(one_rank, run, model):
    before = one_rank.post("/weight_checker", {"action": "checksum"})
    run.add(one_rank)
    weights = masters(model, 5)
    with unstick.Publisher(run.sidecar.address) as publisher:
        version = publisher.publish(
            {name.replace("o_proj.", "o_proj.inner."): weights[name] for name in weights}, step=5
        )
    error = failure(run).error
    assert "no place for 'model.layers.0.self_attn.o_proj.inner.bias'" in error
    assert "nothing fills its 'model.layers.0.self_attn.o_proj.bias'" in error
    assert one_rank.post("/weight_checker", {"action": "checksum"}) == before
    assert one_rank.get("/is_paused") == {"is_paused": False}

    run.add(one_rank, rename={r"\.inner\.": "."})
    assert_read_back(run.settle(version), version)


@pytest.mark.parametrize(
    ("device", "env", "message"),
    [
        ("cpu", {}, "needs a GPU sidecar on the coordinator's host"),
        ("cuda:0", {}, "Duplicate GPU"),
        ("cuda:1", {"GPU_DOUBLE_NCCL_VERSION": "22005"}, "the link has NCCL 2.20.5 on cuda:1"),
        ("cuda:1", {"UNSTICK_NCCL": ""}, "cannot load NCCL"),
    ],
)
def test_a_group_that_cannot_form_leaves_it_serving(
    one_rank, double, serve, model, tmp_path, device, env, message
):
    before = one_rank.logprobs()
    (tmp_path / "libnccl.so.2").write_text("It hides this machine's own.")
    env = env | {"LD_LIBRARY_PATH": str(tmp_path)}
    with Run(serve("--device", device, env=env), model, tmp_path) as run:
        run.add(one_rank)
        run.publish(6)
        assert message in failure(run).error
    assert one_rank.logprobs() == before


def test_a_link_that_dies_between_updates_is_replaced(one_rank, run):
    run.add(one_rank)
    run.deliver(0)
    (link,) = run.sidecar.children()
    os.kill(link, signal.SIGKILL)
    eventually(lambda: not run.sidecar.children())
    version = run.publish(1)
    assert_read_back(run.settle(version), version)


def test_a_broadcast_that_hangs_is_ended(one_rank, run, double):
    run.add(one_rank, timeout=5)
    run.deliver(0)
    double.script("ncclBroadcast", "hang")
    version = run.publish(1)
    engine = run.settle(version)
    assert "waited 5 s" in engine.last_fault
    assert_read_back(engine, version)


def test_a_loader_that_fails_leaves_it_paused_until_a_good_update(one_rank, run):
    run.add(one_rank)
    run.deliver(0)
    one_rank.rpc("break_loading", "fail", DOWN)
    try:
        run.publish(2)
        engine = failure(run)
        assert f"scripted failure at {DOWN}" in engine.error
        assert engine.serving is None
        assert one_rank.get("/is_paused") == {"is_paused": True}
    finally:
        one_rank.rpc("break_loading", "mend")
    version = run.publish(1)
    assert_read_back(run.settle(version), version)
    assert one_rank.logprobs() == one_rank.fresh


def test_an_update_that_was_left_open_is_ended(one_rank, run):
    one_rank.post("/pause")
    one_rank.post("/start_weight_update")
    run.add(one_rank)
    version = run.publish(1)
    assert_read_back(run.settle(version), version)


# These come last, since two ranks answer late for good once they have raised.
def test_a_link_that_is_killed_in_a_broadcast(server, run, double):
    run.add(server)
    run.deliver(0)
    (link,) = run.sidecar.children()
    double.script("ncclBroadcast", "hang")
    version = run.publish(1)
    eventually(lambda: double.fired("ncclBroadcast"))
    os.kill(link, signal.SIGKILL)
    engine = run.settle(version)
    assert "the link died of signal 9" in engine.last_fault
    assert_read_back(engine, version)
    assert server.logprobs() == server.fresh


def test_one_of_two_ranks_fails_while_the_other_waits(two_ranks, run):
    run.add(two_ranks, timeout=5)
    run.deliver(0)
    two_ranks.rpc("fail_once", DOWN, 1)
    version = run.publish(1)
    engine = run.settle(version)
    assert "version 2" in engine.last_fault
    assert_read_back(engine, version)
    assert two_ranks.logprobs() == two_ranks.fresh
