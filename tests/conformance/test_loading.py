"""What either Subscriber does with a real sidecar: slices, checks, waits and its status."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstick
from support import contract
from support.weights import BF16, chunk, masters, publish, same
from unstick import Shard

W = masters(6, 40, 70)
BITS = contract.stochastic(W, "w", tick=1)


def test_slices_arrive_and_are_verified(client, sidecar, transport):
    publish(sidecar, {"w": W, "unwanted": masters(5)})
    slices = [chunk(np.zeros(W.shape, BF16), 1, 3, axis) for axis in range(3)]
    slices.append(Shard(np.zeros((2, 9, 5), BF16), W.shape, offset=(1, 30, 3)))
    slices.append(Shard(np.zeros(5001, BF16), W.shape, start=77))
    expected = [chunk(BITS, 1, 3, axis).data for axis in range(3)]
    expected += [BITS[1:3, 30:39, 3:8], BITS.ravel()[77:5078]]
    with client.Subscriber(
        sidecar.address, name="e", rank=1, world_size=3, transport=transport
    ) as engine:
        assert engine.load_into({"w": slices}) == engine.held == 1
        with unstick.Client(sidecar.address) as control:
            (status,) = control.status().subscribers
        known = ("e", 1, 3, True, transport, None, 1, "read-back", 1, None, status.sidecar)
        size = sum(w.nbytes for w in expected)
        assert dataclasses.astuple(status)[:13] == (*known, size, 0)
        assert (status.bytes_streamed >= size) == (transport == "stream")
    assert all(same(got.data, want) for got, want in zip(slices, expected, strict=True))
    assert "1 of 2" in sidecar.cli("status"), "it must not claim the tensor it did not load"


def test_nothing_is_written_unless_everything_fits(client, sidecar):
    publish(sidecar, {"w": W, "x": masters(5)})
    w = np.zeros(W.shape, BF16)
    misfits = [
        ({"model.x": np.zeros(5, BF16), "y": np.zeros(1, BF16)}, "no tensor 'model.x', 'y'"),
        ({"x": np.zeros(5, np.float32)}, r"served as bfloat16 \[5\], not float32 \[5\]"),
        ({"x": np.zeros((5, 1), BF16)}, r"not bfloat16 \[5, 1\]"),
        ({"x": Shard(np.zeros(3, BF16), (5,), start=3)}, "not fit"),
    ]
    with client.Subscriber(sidecar.address) as engine:
        for other, cause in misfits:
            with pytest.raises(unstick.RefusedError, match=cause):
                engine.load_into({"w": w} | other)
        assert not w.any()
        with pytest.raises(unstick.RefusedError, match="no tensors to load"):
            engine.load_into({})
        assert engine.load_into({"w": w}) == 1


def test_an_engines_own_ties(client, sidecar):
    publish(sidecar, {"a": masters(5), "b": masters(5, seed=1)})
    shared = np.zeros(5, BF16)
    with client.Subscriber(sidecar.address) as engine:
        for names in (["a", "b"], ["head", "a", "b"], ["a", "head", "b"]):
            with pytest.raises(unstick.RefusedError, match="share memory, but the run does not"):
                engine.load_into(dict.fromkeys(names, shared))
        engine.load_into({"head": shared, "b": shared})
    assert same(shared, contract.stochastic(masters(5, seed=1), "b", tick=1))


def test_read_back_catches_tensors_that_overwrite_each_other(client, sidecar, transport):
    publish(sidecar, {"a": masters(10), "b": masters(10, seed=1)})
    memory = np.zeros(19, BF16)
    with client.Subscriber(sidecar.address, name="e", transport=transport) as engine:
        engine.load_into({"a": memory[:10]})
        with pytest.raises(unstick.WrongWeightsError, match="digest of 'a' differs from version 1"):
            engine.load_into({"a": memory[:10], "b": memory[9:]})
        assert engine.held is None
        (status,) = sidecar.run_status()["subscribers"]
        assert (status["held"], status["verification"]) == (None, "unverified")
        assert "'a'" in status["error"]


def test_waiting_for_versions(client, sidecar):
    target = {"w": np.zeros(W.shape, BF16)}
    with client.Subscriber(sidecar.address) as engine, ThreadPoolExecutor() as pool:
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


def test_a_subscriber_follows_a_run_that_starts_afresh(client, sidecar, transport):
    w = np.zeros(W.shape, BF16)
    with client.Subscriber(sidecar.address, transport=transport) as engine:
        for others in [{}, {"a": masters(999)}, {}, {"a": masters(5)}]:
            version = publish(sidecar, {"w": W} | others, len(others), afresh=True)
            assert engine.load_into({"w": w}) == version
            assert same(w, contract.stochastic(W, "w", tick=len(others)))


def test_named_subscribers_stay_listed_until_they_return(client, sidecar):
    publish(sidecar, {"w": W})
    for name in ["e", "", "e"]:
        with client.Subscriber(sidecar.address, name=name) as engine:
            engine.load_into({"w": np.zeros(W.shape, BF16)})
    (listed,) = sidecar.run_status()["subscribers"]
    assert (listed["name"], listed["connected"], listed["held"]) == ("e", False, 1)
