"""How the coordinator takes an engine from version to version, and what it does on faults."""

import socket
import threading

import numpy as np
import pytest

import unstick
from support import weights
from support.scripted_engine import SHAPES
from support.sidecar import eventually


def when(client, condition, name=None):
    def look():
        engine = next(one for one in client.engines() if name in (None, one.name))
        return condition(engine) and engine

    return eventually(look)


def failure(client, name=None):
    return when(client, lambda one: one.state == "failed", name)


@pytest.mark.parametrize(
    ("in_flight", "first"),
    [
        ("drain", ["/sleep?level=0&mode=wait"]),
        ("abort", ["/sleep?level=0&mode=abort"]),
        ("keep", []),
    ],
)
def test_an_update_pauses_loads_drops_caches_labels_and_resumes(
    client, toy, publish, in_flight, first
):
    engine = toy(ranks=2)
    added = client.add_engine(engine.url, in_flight=in_flight)
    assert (added.kind, added.release, added.route, added.ranks) == ("vllm", "0.35.0", "plugin", 2)
    assert (added.state, added.serving, engine.calls) == ("waiting", None, [])

    served = publish(5)
    (status,) = client.wait_for_engines()
    assert (status.serving, status.verification, status.tensors_read_back) == (1, "read-back", 2)
    assert engine.holds(served)
    assert (engine.label, engine.paused) == ("1", False)
    assert engine.calls[: len(first)] == first
    assert [call.split("?")[0] for call in engine.calls[len(first) :]] == [
        "/pause",
        "load",
        "/reset_prefix_cache",
        "/reset_encoder_cache",
        "/update_weight_version",
        "/wake_up",
    ]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("fails midway", "rank 1: out of memory"),
        ("does nothing", "rank 1 does not hold version 2"),
        ("is silent", "no report came from rank 1"),
    ],
)
def test_one_ranks_failure_leaves_all_paused_until_a_full_load(client, toy, publish, fault, reason):
    engine = toy(ranks=2)
    publish(1)
    # Only silence must be waited out, and every healthy call has to beat the same limit.
    client.add_engine(engine.url, name="e", timeout=2 if fault == "is silent" else 60)
    client.wait_for_engines()

    engine.faults[1] = fault
    publish(2)
    status = failure(client)
    assert reason in status.error
    assert (status.serving, status.verification) == (None, "unverified")
    with pytest.raises(unstick.DeadlineError, match=f"version 2 to be served by 'e' .*{reason}"):
        client.wait_for_engines(timeout=0.1)
    assert (engine.paused, engine.label) == (True, "1")

    served = publish(3)
    engine.faults.clear()
    (status,) = client.wait_for_engines()
    assert (status.serving, status.error, engine.paused) == (3, None, False)
    assert reason in status.last_fault or "version 3" in status.last_fault
    assert engine.holds(served)
    assert "load while serving" not in engine.calls


def test_a_cache_that_stays_keeps_the_version_from_being_live(client, toy, publish):
    engine = toy()
    engine.routes["/reset_prefix_cache"] = lambda _: {"success": False}
    publish(1)
    client.add_engine(engine.url)
    assert "/reset_prefix_cache failed" in failure(client).error
    assert (engine.paused, engine.label) == (True, "default")

    engine.routes["/reset_prefix_cache"] = lambda _: {"success": True}
    assert client.wait_for_engines()[0].serving == 1


def test_names_that_differ_are_listed_before_any_write_and_can_be_mapped(client, toy, publish):
    engine = toy(names=["model.a", "model.b"])
    served = publish(1)
    client.add_engine(engine.url)
    error = failure(client).error
    assert "no place for 'a', 'b'" in error
    assert "no tensor fills its 'model.a', 'model.b'" in error
    assert (engine.calls, engine.paused) == ([], False)

    client.add_engine(engine.url, rename={r"^(\w)": r"model.\1"})
    client.wait_for_engines()
    assert engine.holds(served)


def test_a_skip_waives_only_the_parameters_that_it_names(sidecar, client, toy, publish):
    publish(1)
    engine = toy(names=["a", "b", "vision.a"])
    assert "no tensor fills its 'vision.a'" in sidecar.fails(
        "engines", "add", engine.url, "--skip", "^value"
    )
    client.add_engine(engine.url, skip=["^vision"])
    assert client.wait_for_engines()[0].serving == 1


def test_a_draft_is_stale_and_moving_experts_are_refused(sidecar, client, toy):
    engine, config = toy(), {"speculative_config": {"method": "ngram"}}
    engine.routes["/server_info"] = lambda _: {"vllm_config": config}
    assert client.add_engine(engine.url).stale is None
    client.remove_engine(engine.url)
    config["speculative_config"]["method"] = "mtp"
    assert client.add_engine(engine.url).stale == "its draft model (mtp)"
    assert "its draft model (mtp) is stale" in sidecar.cli("engines", "list")
    config["parallel_config"] = {"enable_eplb": True}
    assert "without --enable-eplb" in sidecar.fails("engines", "add", engine.url)


def test_a_folder_is_not_offered_to_a_vllm_that_would_keep_its_experts(
    sidecar, client, toy, tmp_path
):
    engine = toy()
    engine.routes["/server_info"] = lambda _: {
        "vllm_config": {},
        "vllm_env": {"VLLM_RELOAD_MODE": "auto"},
    }
    names = ("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj_bias")
    weights.publish(sidecar, {name: weights.masters(4) for name in names}, 1)
    client.add_engine(engine.url, folder=tmp_path)
    assert "VLLM_RELOAD_MODE=direct" in eventually(lambda: client.engines()[0].error)
    assert not engine.paused


def test_a_tensor_that_is_skipped_is_not_counted(client, toy, publish):
    engine = toy(names=["a"])
    served = publish(1)
    client.add_engine(engine.url, skip=["^b$"])
    assert client.wait_for_engines()[0].tensors_read_back == 1
    assert engine.holds(served)


def test_a_flipped_bit_aborts_what_runs_and_is_reloaded(client, toy, publish):
    engine = toy()
    served = publish(1)
    client.add_engine(engine.url, verify_every=0.1)
    client.wait_for_engines()
    engine.ranks[0].weights["b"].view(np.uint16)[3] ^= 1
    status = when(client, lambda one: one.loads == 2)
    assert "'b' has changed" in status.last_fault
    assert "/sleep?level=0&mode=abort" in engine.calls
    assert engine.holds(served)


@pytest.mark.parametrize("discards", [False, True])
def test_an_engine_is_left_alone_asleep_and_reloaded_awake(client, toy, publish, discards):
    engine = toy()
    publish(1)
    client.add_engine(engine.url)
    client.wait_for_engines()
    engine.asleep = engine.paused = True
    if discards:
        engine.ranks[0].version = None
    assert client.wait_for_engines()[0].state == "asleep"
    engine.calls.clear()
    served = publish(2)
    assert client.wait_for_engines()[0].state == "asleep"
    assert engine.calls == []

    engine.asleep = engine.paused = False
    assert client.wait_for_engines()[0].serving == 2
    assert engine.holds(served)
    assert engine.calls[0].endswith("mode=abort" if discards else "mode=wait")


@pytest.mark.parametrize("paused", [False, True])
def test_weights_that_were_discarded_between_two_looks_are_sent_again(client, toy, publish, paused):
    engine = toy()
    served = publish(1)
    client.add_engine(engine.url)
    client.wait_for_engines()
    engine.paused = paused
    engine.ranks[0].weights["a"][:] = 0
    engine.ranks[0].version = None
    assert client.wait_for_engines()[0].loads == 2
    assert engine.holds(served)


def test_of_two_engines_one_dies_in_an_update_and_is_replaced(client, toy, publish):
    doomed, other = toy(), toy()
    publish(1)
    client.add_engine(doomed.url, name="doomed")
    client.add_engine(other.url, name="other")
    client.wait_for_engines()

    doomed.on_load = doomed.stop
    served = publish(2)
    when(client, lambda one: one.serving == 2, "other")
    assert doomed.url in when(client, lambda one: one.state == "unreachable", "doomed").error

    doomed.on_load = lambda: None
    doomed.start()
    assert [one.serving for one in client.wait_for_engines()] == [2, 2]
    assert doomed.holds(served)


@pytest.mark.parametrize("moment", ["/pause", "/reset_prefix_cache", "/is_paused"])
def test_an_engine_that_restarts_between_two_calls_is_not_written_to(client, toy, publish, moment):
    """The last moment is just after it has said that it is still paused."""
    engine = toy()
    client.add_engine(engine.url)
    route, label, labels = engine.routes[moment], engine.routes["/update_weight_version"], []

    def answer_and_restart(body):
        answer = route(body)
        engine.routes[moment] = route
        engine.paused, engine.ranks[0].version = False, None
        engine.ranks[0].weights["a"][:] = 0
        return answer

    def hangs_up(path):
        if path == moment:
            engine.hangs_up = lambda _: False
        return path == moment

    engine.routes[moment], engine.hangs_up = answer_and_restart, hangs_up
    engine.routes["/update_weight_version"] = lambda b: labels.append(engine.paused) or label(b)
    served = publish(1)
    (status,) = client.wait_for_engines()
    assert "load while serving" not in engine.calls
    assert labels == [True]
    assert ("connection" if moment == "/is_paused" else "no longer paused") in status.last_fault
    assert engine.holds(served)


def test_an_engine_that_restarts_just_before_it_is_resumed_does_not_count(client, toy, publish):
    engine = toy()
    client.add_engine(engine.url)
    resume = engine.routes["/wake_up"]

    def restart_and_agree(body):
        engine.routes["/wake_up"] = resume
        engine.label, engine.ranks[0].version = "default", None
        engine.ranks[0].weights["a"][:] = 0
        return resume(body)

    engine.routes["/wake_up"] = restart_and_agree
    served = publish(1)
    (status,) = client.wait_for_engines()
    assert engine.holds(served)
    assert "so it has restarted" in status.last_fault


def test_a_call_that_is_given_up_is_reset_so_that_no_rest_of_it_arrives_later(client):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        with pytest.raises(unstick.RefusedError, match="waited 1 s"):
            client.add_engine(f"127.0.0.1:{silent.getsockname()[1]}", timeout=1)
        with silent.accept()[0] as connection:
            eventually(lambda: connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))


def test_a_restarted_engine_is_paused_even_if_there_are_no_weights_to_give(serve, toy, publish):
    coordinator = serve(command="coordinator")
    holder = serve("--join", coordinator.address)
    engine = toy()
    publish(1, to=holder)
    with unstick.Client(coordinator.address) as client:
        client.add_engine(engine.url, sidecar=holder.address)
        client.wait_for_engines()
        holder.stop()
        engine.stop()
        engine.start()
        eventually(lambda: engine.paused)
        assert "restarted" in failure(client).error

        holder.start()
        served = publish(1, to=holder)
        assert client.wait_for_engines()[0].serving == 1
    assert engine.holds(served)


def test_engines_outlive_a_restart_of_the_coordinator(sidecar, toy, publish):
    engine = toy()
    publish(1)
    sidecar.cli("engines", "add", engine.url, "--name", "kept")
    sidecar.cli("engines", "wait")
    sidecar.restart()
    (status,) = sidecar.json("engines", "list")
    assert (status["name"], status["serving"], engine.paused) == ("kept", None, False)

    served = publish(2)
    assert sidecar.json("engines", "wait")[0]["serving"] == 2
    assert engine.holds(served)
    assert "goes on serving version 2" in sidecar.cli("engines", "remove", engine.url)
    assert sidecar.run_status()["subscribers"] == []
    sidecar.restart()
    assert sidecar.json("engines", "list") == []


def test_a_version_stays_whole_for_a_slow_engine_while_the_trainer_goes_on(client, toy, publish):
    started, go_on = threading.Event(), threading.Event()
    slow = toy(on_load=lambda: (started.set(), go_on.wait(60)))
    quick = toy()
    client.add_engine(slow.url, name="slow")
    client.add_engine(quick.url, name="quick")
    publish(1)
    assert started.wait(30)
    for step in (2, 3, 4):
        served = publish(step)
        when(client, lambda one, step=step: one.serving == step, "quick")
    go_on.set()
    status = client.wait_for_engines()[1]
    assert (status.serving, status.loads, status.last_fault) == (4, 2, None)
    assert slow.holds(served)


def test_a_drain_holds_no_version_and_ends_on_the_newest(client, toy, publish):
    go_on = threading.Event()
    engines = []
    for step in (1, 2, 3):
        engine = toy()
        engine.routes["/sleep"] = lambda _: go_on.wait(60)
        engines.append(engine)
        client.add_engine(engine.url)
        publish(step)
        eventually(lambda engine=engine: engine.calls)
    served = publish(4)
    assert [version.weights_held for version in client.versions()] == [False, False, False, True]
    go_on.set()
    assert [(one.serving, one.loads) for one in client.wait_for_engines()] == [(4, 1)] * 3
    assert all(engine.holds(served) for engine in engines)


@pytest.mark.parametrize("paused", [False, True])
def test_an_engine_is_left_as_it_was_if_the_version_is_lost_in_a_drain(serve, toy, publish, paused):
    coordinator = serve(command="coordinator")
    # A stored copy would outlast the holder.
    holder, beside = (serve("--join", coordinator.address, "--receive", "stream") for _ in range(2))
    engine = toy()
    served = publish(1, to=holder)
    with unstick.Client(coordinator.address) as client:
        client.add_engine(engine.url, sidecar=beside.address)
        client.wait_for_engines()
        engine.paused = paused
        lost = threading.Event()
        engine.routes["/sleep"] = lambda _: lost.wait(60)
        publish(2, to=holder)
        when(client, lambda one: one.serving is None)
        holder.stop()
        eventually(lambda: not client.status().current.weights_held)
        lost.set()
        status = failure(client)
    assert (status.serving, engine.paused) == (1, paused)
    assert "version 2 was not loaded" in status.error
    assert engine.holds(served)


def test_replicas_in_turn_are_never_paused_together(client, toy, publish):
    paused = []
    engines = [
        toy(on_load=lambda: paused.append(sum(one.paused for one in engines))) for _ in range(3)
    ]
    for engine in engines:
        client.add_engine(engine.url, in_turn="rollout")
    for step in range(1, 6):
        publish(step)
        client.wait_for_engines()
    assert paused == [1] * 15


def test_a_version_that_one_replica_cannot_load_does_not_stop_the_other(client, toy, publish):
    engines = [toy(), toy()]
    publish(1)
    for engine in engines:
        client.add_engine(engine.url, in_turn="rollout")
    client.wait_for_engines()
    for engine in engines:
        engine.faults[0] = "fails midway"
    publish(2)
    eventually(lambda: any(engine.calls.count("load") > 2 for engine in engines))
    assert sorted(one.serving or 0 for one in client.engines()) == [0, 1]


def test_a_thousand_syncs_leak_nothing(sidecar, client, toy):
    engine = toy()
    client.add_engine(engine.url)
    tensors = {name: weights.masters(*shape) for name, shape in SHAPES.items()}
    with unstick.Publisher(sidecar.address) as publisher:
        for step in range(1, 1001):
            client.wait_for_engines(publisher.publish(tensors, step))
            if step == 200:
                descriptors, memory = sidecar.descriptors(), sidecar.memory("VmRSS")
    assert client.engines()[0].loads == 1000
    assert sidecar.descriptors() <= descriptors + 2
    assert sidecar.memory("VmRSS") < memory + (4 << 20)


def test_a_rank_cannot_claim_a_version_that_it_did_not_load(sidecar, publish):
    publish(1)
    with unstick.Subscriber(sidecar.address, name="e") as subscriber:
        subscriber.load_part({"b": np.zeros(7, weights.BF16)}, version=1)
        assert (subscriber.held, sidecar.subscriber("e")["held"]) == (None, None)
        with pytest.raises(unstick.RefusedError, match="version 2 is reported"):
            subscriber.report(version=2)
        subscriber.report(version=1, read_back=1, received=["a"])
        row = sidecar.subscriber("e")
    assert (row["held"], row["verification"], row["tensors"]) == (1, "received", 2)
