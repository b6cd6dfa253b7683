"""Weights crossing between sidecars."""

import numpy as np
import pytest
from safetensors import safe_open

import unstick
from support import contract, ranks, wire
from support.cluster import BUCKET, MODEL, MODEL_BYTES, together
from support.gpu import place, read
from support.sidecar import eventually, memory_of
from support.weights import BF16, fetch, masters, same

MIB = 1 << 20


@pytest.fixture(scope="module")
def smollm2():
    """Its weights as fp32 masters, moved off the bf16 grid as training would."""
    from huggingface_hub import errors, hf_hub_download

    try:
        path = hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except errors.LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")
    with safe_open(path, "numpy") as file:
        return {
            name: file.get_tensor(name).astype(np.float32) * np.float32(1.001)
            for name in file.offset_keys()
        }


def test_smollm2_crosses_four_networks_within_the_receivers_staging(
    network, cluster, spawn, smollm2
):
    cluster.use(smollm2)
    cluster.spawn = spawn
    cluster.network, cluster.flags = network, ["--bucket-size", "4MiB", "--receive", "stream"]
    for name in ("t0", "t1", "e0", "e1"):
        cluster.add(name)
    receivers = [cluster.sidecars["e0"], cluster.sidecars["e1"]]
    idle = [receiver.memory("VmHWM") for receiver in receivers]
    trainers = cluster.trainers("t0", "t1")
    engines = [cluster.engine("e0", ranks.columns(1, 3)), cluster.engine("e1", ranks.whole)]
    assert together(trainers, "publish", 7) == together(engines, "load") == [1, 1]
    assert together(engines, "differences", cluster.rounded(7)) == [[], []]

    staging, size = 3 * 4 * MIB, 2 * sum(tensor.size for tensor in smollm2.values())
    for receiver, before in zip(receivers, idle, strict=True):
        assert receiver.json("status")["sidecar"]["memory_used"] == 0
        assert receiver.memory("VmHWM") - before < staging + 8 * MIB
        for link in receiver.children():
            assert memory_of(link, "VmHWM") < before + staging + 8 * MIB
    for name in ("t0", "t1"):
        assert cluster.sidecars[name].json("status")["sidecar"]["memory_used"] == size // 2
        eventually(lambda: cluster.head.member(name)["bytes_sent"] >= size * 2 // 3)  # noqa: B023
        assert cluster.head.member(name)["bytes_received"] == 0


@pytest.mark.parametrize("receive", ["store", "stream"])
@pytest.mark.parametrize("maps", [False, True], ids=["linked", "mapped"])
def test_any_sharding_reaches_any_slicing(cluster, maps, receive):
    cluster.start_coordinator()
    cluster.maps = maps
    for name in "abc":
        cluster.add(name, "--receive", receive)
    cuts = [ranks.whole, ranks.rows(2, 3), ranks.columns(0, 2), ranks.Cut(1, 3, None)]
    engines = [cluster.engine(name, cut) for name, cut in zip("cbac", cuts, strict=True)]
    for step, axis in enumerate([0, -1, None], 1):
        trainers = cluster.trainers(*"aba", cuts=[ranks.Cut(r, 3, axis) for r in range(3)])
        assert together(trainers, "publish", step) == [step] * 3
        assert together(engines, "load") == [step] * 4
        assert together(engines, "differences", cluster.rounded(step)) == [[]] * 4
    status = cluster.head.json("status")
    assert (status["generation"] is None, status["last_link_failure"]) == (maps, None)


def test_trainers_get_full_replicas_from_each_other_and_their_own_shards_in_place(cluster):
    names = "abc"
    for name in names:
        cluster.add(name)
    trainers = cluster.trainers(*names)
    full = [cluster.engine(name) for name in names]
    own = [cluster.engine(n, ranks.rows(r, 3), name=f"own {n}") for r, n in enumerate(names)]
    for step in (1, 2, 3):
        together(trainers, "publish", step)
        assert together(full + own, "load") == [step] * 6
    assert together(full + own, "differences", cluster.rounded(3)) == [[]] * 6
    for name in names:
        mine, everything = cluster.head.subscriber(f"own {name}"), cluster.head.subscriber(name)
        assert (mine["bytes_fetched"], mine["sidecar"]) == (0, name)
        assert everything["bytes_fetched"] == MODEL_BYTES - mine["bytes"]
    assert cluster.head.run_status()["current"]["counts"]["changed"] > 0


def test_replicas_on_different_sidecars_must_agree(cluster):
    a, b = cluster.add("a"), cluster.add("b")
    pair = [
        cluster.spawn(unstick.Publisher, s.address, rank=r, world_size=2)
        for r, s in enumerate([a, b])
    ]
    for rank, publisher in enumerate(pair):
        publisher.begin("publish", {"w": masters(50, seed=rank)}, 1)
    for publisher in pair:
        with pytest.raises(unstick.RefusedError, match="replicas disagree"):
            publisher.result()


@pytest.mark.parametrize("transport", ["shared", "stream"])
def test_the_command_line_and_every_dtype_work_through_a_member(cluster, transport, tmp_path):
    a, b = cluster.add("a"), cluster.add("b")
    kept = {f"k{n}": np.arange(3001).astype(n) for n in ("uint8", "float16", "int32", "float64")}
    cluster.use(MODEL | kept | {"scalar": masters(), "empty": masters(0, 4)})
    b.cli("push", cluster.masters, "--step", 4, "--transport", transport)
    a.cli("pull", tmp_path / "out.safetensors", "--transport", transport)
    assert (tmp_path / "out.safetensors").read_bytes() == cluster.rounded(4).read_bytes()
    assert b.json("versions") == a.json("versions") == [b.json("watch", "--count", 1)]


def test_an_unchanged_tensor_is_sent_again_only_if_it_is_no_longer_held(cluster):
    a, b = cluster.add("a"), cluster.add("b")
    model = {"frozen": masters(40, 90).astype(BF16).astype(np.float32), "trained": masters(3000)}
    frozen = place(np.zeros((40, 45), BF16), b.gpu)
    slices = {
        "frozen": unstick.Shard(frozen, (40, 90), offset=(0, 45)),
        "trained": place(np.zeros(3000, BF16), b.gpu),
    }
    with unstick.Publisher(a.address) as trainer, unstick.Subscriber(b.address, name="e") as engine:

        def fetched_at(step):
            assert trainer.publish(model, step) == engine.load_into(slices)
            assert same(read(frozen), model["frozen"][:, 45:].astype(BF16))
            trained = contract.stochastic(model["trained"], "trained", tick=step)
            assert same(read(slices["trained"]), trained)
            return a.subscriber("e")["bytes_fetched"]

        assert [fetched_at(1), fetched_at(2), fetched_at(2)] == [3600 + 6000, 6000, 0]
        frozen = place(np.ones((40, 45), BF16), b.gpu)  # As after an engine's sleep.
        slices["frozen"] = unstick.Shard(frozen, (40, 90), offset=(0, 45))
        assert [fetched_at(3), fetched_at(4)] == [3600 + 6000, 6000]
    # The sidecar's copy had the frozen one all along. Only padding is added.
    assert 0 <= cluster.traffic()["b"][1] - (3600 + 4 * 6000) < 200


def test_a_subscriber_that_never_takes_its_bucket_delays_nobody(cluster):
    a, b = cluster.add("a"), cluster.add("b", "--receive", "stream")
    w = masters(10 * BUCKET)
    with unstick.Publisher(a.address, timeout=0) as trainer, wire.subscriber(b) as stalled:
        trainer.publish({"w": w}, 1)
        stalled.ask(load={"layout": wire.layout("bfloat16", w.size)})
        assert stalled.receive().batch.lent
        for step in (2, 3, 4):
            trainer.publish({"w": w}, step)
            assert same(fetch(b)["w"], contract.stochastic(w, "w", tick=step))
        assert [v["weights_held"] for v in b.json("versions")] == [True, False, False, True]
        batches = [stalled.ask(batch_taken={}).batch for _ in range(19)]
        assert batches[-1].last
        digest = contract.digest(contract.stochastic(w, "w", tick=1))
        assert wire.acknowledge(stalled, digest).HasField("acknowledged")


def test_memory_and_descriptors_stay_flat(cluster):
    a, b = cluster.add("a"), cluster.add("b")
    w, out = {"w": place(masters(5000), a.gpu)}, {"w": place(np.zeros(5000, BF16), b.gpu)}

    def memory_after(steps):
        for step in steps:
            assert trainer.publish(w, step) == engine.load_into(out)
        pids = [pid for s in (a, b) for pid in (s.process.pid, *s.children())]
        return sum(memory_of(pid, "VmRSS") for pid in pids)

    with unstick.Publisher(a.address) as trainer, unstick.Subscriber(b.address) as engine:
        before, descriptors = memory_after(range(50)), a.descriptors() + b.descriptors()
        assert memory_after(range(50, 350)) - before < 4 * MIB
        # A sidecar's check of its health holds one more for a moment.
        eventually(lambda: a.descriptors() + b.descriptors() <= descriptors)
