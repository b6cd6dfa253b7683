"""Loading: slices, checks before any write, waiting, and what the status claims."""

import dataclasses
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstick
from support import contract
from support.sidecar import eventually
from support.weights import BF16, chunk, masters, publish, same
from unstick import Shard, Subscriber

W = masters(6, 40, 70)
BITS = contract.stochastic(W, "w", tick=1)


def test_slices_arrive_and_are_verified(sidecar, transport):
    publish(sidecar, {"w": W, "unwanted": masters(5)})
    slices = [chunk(np.zeros(W.shape, BF16), 1, 3, axis) for axis in range(3)]
    slices.append(Shard(np.zeros((2, 9, 5), BF16), W.shape, offset=(1, 30, 3)))
    slices.append(Shard(np.zeros(5001, BF16), W.shape, start=77))
    expected = [chunk(BITS, 1, 3, axis).data for axis in range(3)]
    expected += [BITS[1:3, 30:39, 3:8], BITS.ravel()[77:5078]]
    with Subscriber(sidecar.address, name="e", rank=1, world_size=3, transport=transport) as engine:
        assert engine.load_into({"w": slices}) == engine.held == 1
        assert engine.transport == transport
        with unstick.Client(sidecar.address) as client:
            (status,) = client.status().subscribers
        known = ("e", 1, 3, True, transport, None, 1, "read-back", 1, None, status.sidecar)
        size = sum(w.nbytes for w in expected)
        assert dataclasses.astuple(status)[:13] == (*known, size, 0)
        assert (status.bytes_streamed >= size) == (transport == "stream")
    assert all(same(got.data, want) for got, want in zip(slices, expected, strict=True))
    assert "1 of 2" in sidecar.cli("status"), "it must not claim the tensor it did not load"


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"model.x": np.zeros(5, BF16), "y": np.zeros(1, BF16)}, "no tensor 'model.x', 'y'"),
        ({"x": np.zeros(5, np.float32)}, r"served as bfloat16 \[5\], not float32 \[5\]"),
        ({"x": np.zeros((5, 1), BF16)}, r"not bfloat16 \[5, 1\]"),
        ({"x": Shard(np.zeros(3, BF16), (5,), start=3)}, "do not fit"),
        ({"x": np.frombuffer(bytes(10), BF16)}, "read-only"),
    ],
)
def test_nothing_is_written_unless_everything_fits(sidecar, other, cause):
    publish(sidecar, {"w": W, "x": masters(5)})
    w = np.zeros(W.shape, BF16)
    with Subscriber(sidecar.address) as engine:
        with pytest.raises(unstick.RefusedError, match=cause):
            engine.load_into({"w": w} | other)
        assert not w.any()
        with pytest.raises(unstick.RefusedError, match="no tensors to load"):
            engine.load_into({})
        assert engine.load_into({"w": w}) == 1


def test_an_engines_own_ties(sidecar):
    publish(sidecar, {"a": masters(5), "b": masters(5, seed=1)})
    shared = np.zeros(5, BF16)
    with Subscriber(sidecar.address) as engine:
        for names in (["a", "b"], ["head", "a", "b"], ["a", "head", "b"]):
            with pytest.raises(unstick.RefusedError, match="share memory, but the run does not"):
                engine.load_into(dict.fromkeys(names, shared))
        engine.load_into({"head": shared, "b": shared})
    assert same(shared, contract.stochastic(masters(5, seed=1), "b", tick=1))


def test_read_back_catches_tensors_that_overwrite_each_other(sidecar, transport):
    publish(sidecar, {"a": masters(10), "b": masters(10, seed=1)})
    memory = np.zeros(19, BF16)
    with Subscriber(sidecar.address, name="e", transport=transport) as engine:
        engine.load_into({"a": memory[:10]})
        with pytest.raises(unstick.WrongWeightsError, match="digest of 'a' differs from version 1"):
            engine.load_into({"a": memory[:10], "b": memory[9:]})
        assert engine.held is None
        (status,) = sidecar.run_status()["subscribers"]
        assert (status["held"], status["verification"]) == (None, "unverified")
        assert "'a'" in status["error"]


@pytest.mark.filterwarnings("ignore:no tensor is float32")
def test_among_many_small_tensors_unchanged_ones_cost_no_new_plan(serve, transport):
    sidecar = serve()
    weights = {f"w{i}": np.full(4, i, np.int16) for i in range(1000)}
    targets = {name: 0 * values for name, values in weights.items()}
    with Subscriber(sidecar.address, transport=transport, deltas="never") as engine:
        for step in (1, 2):
            weights["w7"] += 1
            publish(sidecar, weights, step)
            engine.load_into(targets)
        (status,) = sidecar.run_status()["subscribers"]
    assert status["bytes_delivered"] == (8000 if transport == "shared" else 8)
    assert all(same(targets[name], values) for name, values in weights.items())


def test_waiting_for_versions(sidecar):
    target = {"w": np.zeros(W.shape, BF16)}
    with Subscriber(sidecar.address) as engine, ThreadPoolExecutor() as pool:
        with pytest.raises(unstick.DeadlineError, match=r"0.1 s for the publishers.*no versions"):
            engine.load_into(target, timeout=0.1)
        for step, wanted in enumerate([{}, {"newer_than": 1}, {"version": 3}], 1):
            loading = pool.submit(engine.load_into, target, **wanted)
            publish(sidecar, {"w": W}, step)
            assert loading.result() == step
        with pytest.raises(unstick.DeadlineError, match=r"above 3.* is at version 3"):
            engine.load_into(target, newer_than=3, timeout=0.1)
        with pytest.raises(
            unstick.NotFoundError, match=r"version 2 .* gone.* current version is 3"
        ):
            engine.load_into(target, version=2)
        assert engine.held == 3


def test_close_ends_a_wait_in_another_thread(sidecar):
    engine = Subscriber(sidecar.address, timeout=250)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(engine.load_into, {"w": np.zeros(1, BF16)})
        eventually(engine._lock.locked)
        engine.close()
        assert isinstance(loading.exception(30), unstick.UnstickError)


def test_a_subscriber_follows_a_run_that_starts_afresh(sidecar, transport):
    w = np.zeros(W.shape, BF16)
    with Subscriber(sidecar.address, transport=transport) as engine:
        for others in [{}, {"a": masters(999)}, {}, {"a": masters(5)}]:
            version = publish(sidecar, {"w": W} | others, len(others), afresh=True)
            assert engine.load_into({"w": w}) == version
            assert same(w, contract.stochastic(W, "w", tick=len(others)))


def test_no_load_mixes_versions_while_they_alternate(sidecar, transport):
    done = threading.Event()

    def read(seen):
        tensors = {name: np.zeros(20_000, BF16) for name in "ab"}
        with Subscriber(sidecar.address, transport=transport) as engine:
            while not done.is_set():
                version = engine.load_into(tensors)
                assert all((t == 1 + version.step % 2).all() for t in tensors.values())
                seen.add(version)

    with ThreadPoolExecutor() as pool, unstick.Publisher(sidecar.address) as trainer:
        readers = {pool.submit(read, seen): seen for seen in (set(), set(), set())}
        try:
            for step in itertools.count():
                if step >= 100 and all(len(s) > 2 or one.done() for one, s in readers.items()):
                    break
                trainer.publish({n: np.full(20_000, 1 + step % 2, np.float32) for n in "ab"}, step)
        finally:
            done.set()
        for reader in readers:
            reader.result()


def test_named_subscribers_stay_listed_until_they_return(sidecar):
    publish(sidecar, {"w": W})
    for name in ["e", "", "e"]:
        with Subscriber(sidecar.address, name=name) as engine:
            engine.load_into({"w": np.zeros(W.shape, BF16)})
    (listed,) = sidecar.run_status()["subscribers"]
    assert (listed["name"], listed["connected"], listed["held"]) == ("e", False, 1)
