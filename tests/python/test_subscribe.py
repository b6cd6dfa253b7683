"""Loading in Python. What both clients do is in tests/conformance."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstick
from support.sidecar import eventually
from support.weights import BF16, masters, publish, same
from unstick import Subscriber

W = masters(6, 40, 70)


def test_nothing_is_written_if_an_array_is_read_only(sidecar):
    publish(sidecar, {"w": W, "x": masters(5)})
    w = np.zeros(W.shape, BF16)
    with (
        Subscriber(sidecar.address) as engine,
        pytest.raises(unstick.RefusedError, match="read-only"),
    ):
        engine.load_into({"w": w, "x": np.frombuffer(bytes(10), BF16)})
    assert not w.any()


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


def test_close_ends_a_wait_in_another_thread(sidecar):
    engine = Subscriber(sidecar.address, timeout=250)
    with ThreadPoolExecutor() as pool:
        loading = pool.submit(engine.load_into, {"w": np.zeros(1, BF16)})
        eventually(engine._lock.locked)
        engine.close()
        assert isinstance(loading.exception(30), unstick.UnstickError)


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
