"""What a version costs each link, each host and the coordinator, and who waits for whom."""

import contextlib
import os
import signal

import numpy as np
import pytest

import unstick
from support import contract, ranks, wire
from support.cluster import BUCKET, MODEL, MODEL_BYTES, call, together
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import eventually, freeze
from support.weights import BF16, fetch, masters, publish, same

MIB = 1 << 20


def about(counted, size):
    """Cells are padded."""
    return size <= counted <= 1.1 * size


def sync(trainers, engines, step):
    assert together(trainers, "publish", step) == [step] * len(trainers)
    assert together(engines, "load") == [step] * len(engines)


def cost_of_sync(cluster, trainers, engines, step):
    before = cluster.traffic()
    sync(trainers, engines, step)
    assert together(engines, "differences", cluster.rounded(step)) == [[]] * len(engines)
    after = cluster.traffic()
    return {name: np.subtract(after[name], before[name]) for name in after}


@pytest.mark.parametrize("sliced", [False, True], ids=["whole", "sliced"])
def test_a_byte_leaves_the_trainer_once_and_enters_a_sidecar_once(cluster, sliced):
    cluster.start_coordinator("--peer-timeout", "4")
    for name in "tabc":
        cluster.add(name)
    cuts = [ranks.rows(0, 2), ranks.columns(1, 2), ranks.whole] if sliced else [ranks.whole] * 3
    trainers, engines = cluster.trainers("t"), list(map(cluster.engine, "abc", cuts))
    sync(trainers, engines, 1)
    cost = cost_of_sync(cluster, trainers, engines, 2)
    assert about(cost["t"][0], MODEL_BYTES)
    for name in "abc":
        status = cluster.head.subscriber(name)
        assert about(cost[name][1], status["bytes"])
        assert (status["slices_stored"], status["slices_staged"]) == (True, None)


def test_a_version_enters_a_host_once_and_its_sidecars_map_it(network, cluster):
    cluster.network, cluster.maps = network, True
    cluster.add("t", "--peer-timeout", "4"), cluster.add("a"), cluster.add("b", beside="a")
    cluster.add("near", beside="t")
    engines = [cluster.engine(name) for name in ("a", "b", "near")]
    engines.append(cluster.engine("b", ranks.columns(0, 2), name="half"))
    trainers = cluster.trainers("t")
    sync(trainers, engines, 1)
    cost = cost_of_sync(cluster, trainers, engines, 2)
    assert about(cost["t"][0] + cost["near"][0], MODEL_BYTES)
    assert about(cost["a"][1] + cost["b"][1], MODEL_BYTES)
    assert cost["near"][1] == cost["a"][0] == cost["b"][0] == 0


def test_a_gpu_that_cannot_be_mapped_is_linked_and_the_status_says_so(cluster, on_gpus):
    if not on_gpus:
        pytest.skip("host memory can always be mapped")
    for name in "te":
        cluster.add(name, "--within-host", "map")
    engine = cluster.engine("e")
    sync(cluster.trainers("t"), [engine], 1)
    assert call(engine, "differences", cluster.rounded(1)) == []
    failure = cluster.head.json("status")["last_link_failure"]
    assert "cannot borrow from sidecar 't'" in failure
    assert failure.endswith("it uses its link instead")


def test_a_late_joiner_costs_the_trainer_nothing(cluster):
    cluster.add("t", "--peer-timeout", "4"), cluster.add("early")
    trainers, early = cluster.trainers("t"), cluster.engine("early")
    sync(trainers, [early], 1)
    cluster.add("late")
    late = cluster.engine("late", ranks.columns(0, 2))
    assert call(late, "load") == 1
    assert call(late, "differences", cluster.rounded(1)) == []
    assert about(cluster.traffic()["t"][0], MODEL_BYTES)
    assert about(cost_of_sync(cluster, trainers, [early, late], 2)["t"][0], MODEL_BYTES)
    status = cluster.head.json("status")
    assert (status["generation"], status["last_link_failure"]) == (2, None)
    eventually(lambda: all(len(s.children()) == 1 for s in cluster.sidecars.values()))


def test_a_version_arrives_before_it_is_asked_for(cluster):
    t, _ = cluster.add("t"), cluster.add("e")
    trainers, engine = cluster.trainers("t"), cluster.engine("e")
    call(trainers[0], "publish", 1)
    call(engine, "declare")
    # A version that is replaced before its round is planned is never sent.
    eventually(lambda: t.member("e")["bytes_received"] >= MODEL_BYTES)
    call(trainers[0], "publish", 2)
    eventually(lambda: t.member("e")["bytes_received"] >= 2 * MODEL_BYTES)
    for link in t.children():
        freeze(link)
    assert call(engine, "load") == 2
    assert call(engine, "differences", cluster.rounded(2)) == []
    assert t.json("status")["last_link_failure"] is None


def test_a_driven_engine_is_not_paused_until_the_version_is_in_its_sidecar(cluster):
    t, e = cluster.add("t", "--peer-timeout", "120"), cluster.add("e")
    model = {name: masters(*shape) for name, shape in SHAPES.items()}
    with contextlib.ExitStack() as stack:
        engine = ScriptedEngine()
        stack.callback(engine.stop)
        client = stack.enter_context(unstick.Client(t.address))
        publish(t, model, 1)
        client.add_engine(engine.url, sidecar=e.address, serve_share=0)
        client.wait_for_engines(1)
        (link,) = t.children()
        freeze(link)
        pause = "/sleep?level=0&mode=wait"
        pauses = engine.calls.count(pause)
        publish(t, model, 2)
        with pytest.raises(unstick.DeadlineError):
            client.wait_for_engines(2, timeout=1)
        assert (engine.calls.count(pause), client.engines()[0].serving) == (pauses, 1)
        os.kill(link, signal.SIGCONT)
        client.wait_for_engines(2)
        assert engine.calls.count(pause) == pauses + 1
        assert engine.holds(fetch(t))


def test_the_coordinators_messages_go_by_the_sidecars_and_not_by_the_model(cluster):
    head = cluster.start_coordinator()
    for name in "tabc":
        cluster.add(name)

    def messages(run, model, names):
        cluster.use(model)
        trainers = cluster.trainers("t", run=run)
        engines = [cluster.engine(name, run=run) for name in names]
        counts = []
        for step in range(1, 7):
            sync(trainers, engines, step)
            counts.append(head.json("status")["messages"])
        together(trainers + engines, "close")
        # Links form in the first step, and a step's last message may be counted with the next.
        return np.median(np.diff(counts))

    large = {f"w{i}": masters(3 * BUCKET, seed=i) for i in range(20)}
    one, two, three = (messages(names, MODEL, names) for names in ("a", "ab", "abc"))
    # Timing adds a message to some steps. One for each tensor would add twenty.
    assert messages("large", large, "abc") == pytest.approx(three, abs=3)
    assert [two - one, three - two] == pytest.approx([10, 10], abs=3)


def test_engines_that_read_copies_hold_none_of_the_trainers_buffers(cluster):
    a, b = cluster.add("a"), cluster.add("b")
    w = masters(2048)
    with (
        unstick.Publisher(a.address, timeout=0) as trainer,
        wire.subscriber(b) as first,
        wire.subscriber(b) as second,
        wire.subscriber(b) as third,
    ):
        readers = [first, second, third]
        for step, reader in enumerate(readers, 1):
            trainer.publish({"w": w}, step)
            wire.start_load(reader, w.size, lease_seconds=3600)
        for step in range(4, 9):
            trainer.publish({"w": w}, step)
            eventually(lambda: sum(v["weights_held"] for v in a.json("versions")) == 1)
        assert a.json("status")["sidecar"]["memory_used"] <= 3 * 4096
        for step, reader in enumerate(readers, 1):
            digest = contract.digest(contract.stochastic(w, "w", tick=step))
            assert wire.acknowledge(reader, digest).HasField("acknowledged")


@pytest.mark.parametrize("where", ["t", "e"], ids=["beside the trainer", "elsewhere"])
@pytest.mark.parametrize("declared", [False, True], ids=["learned", "declared"])
def test_parts_keep_their_version_while_the_trainer_goes_on(cluster, where, declared):
    head, _ = cluster.add("t"), cluster.add("e")
    (trainer,), engine = cluster.trainers("t", timeout=0), cluster.engine(where, name="e")
    step = call(trainer, "publish", 1)
    if declared:
        call(engine, "declare")
    staged = []
    for _ in range(2):
        version = step
        for name in MODEL:
            assert call(engine, "load_part", name, version) == version
            step = call(trainer, "publish", step + 1)
        call(engine, "report", version)
        assert call(engine, "differences", cluster.rounded(version)) == []
        status = head.subscriber("e")
        assert (status["held"], status["loading"], status["bytes"]) == (version, None, MODEL_BYTES)
        staged.append(status["slices_staged"])
    assert staged == [None if declared or where == "t" else "they were not declared", None]


def test_slices_that_do_not_fit_are_staged_and_a_trainer_comes_first(cluster):
    w, out = masters(50_000), {"w": np.zeros(50_000, BF16)}
    a, b = cluster.add("a"), cluster.add("b", "--hold", "host", "--memory-budget", "400000")
    with unstick.Publisher(a.address) as trainer, unstick.Subscriber(b.address, name="e") as engine:

        def staged_at(step):
            assert trainer.publish({"w": w}, step) == engine.load_into(out)
            assert same(out["w"], contract.stochastic(w, "w", tick=step))
            (run,) = a.json("status", "--run", "default")["runs"]
            return run["subscribers"][0]["slices_staged"]

        assert staged_at(1) is None
        with unstick.Publisher(b.address, run="other") as other:
            other.publish({"w": w}, 1)
            eventually(lambda: b.json("status")["sidecar"]["memory_used"] < 150_000)
            assert "--memory-budget has no room for 2 copies" in staged_at(2)


def test_a_slow_link_is_planned_around(network, cluster, on_gpus):
    if on_gpus:
        pytest.skip("the double of NCCL does not use the network")
    cluster.network, cluster.flags = network, []
    cluster.use({"w": masters(16 * MIB)})  # Far more than the sockets' buffers hold.
    cluster.add("t", "--peer-timeout", "3")
    for name in ("a", "slow", "z"):
        cluster.add(name)
    trainers = cluster.trainers("t")
    slow, *fast = (cluster.engine(name) for name in ("slow", "a", "z"))
    sync(trainers, [slow, *fast], 1)

    network.limit(cluster.sidecars["slow"].ip, "8mbit")  # Half a minute for a version.
    sync(trainers, fast, 2)
    # Now, since the slow one's own round is soon found slow too, which replaces this.
    failure = cluster.head.json("status")["last_link_failure"]
    assert "sidecar 'slow' now gets its versions after them" in failure
    for step in (3, 4):
        sync(trainers, fast, step)
    assert cluster.head.member("slow")["bytes_received"] < 2 * 32 * MIB

    network.limit(cluster.sidecars["slow"].ip, "1gbit")
    assert call(slow, "load") == 4
    assert together([slow, *fast], "differences", cluster.rounded(4)) == [[]] * 3
