"""Streamed loads that are changes from the last one."""

import contextlib
import time

import numpy as np
import pytest

import unstick
from support.weights import BF16, chunk, fetch, masters, same
from unstick import _native

SHAPE = (256, 300)


class Follower:
    """A run whose masters take small steps, and one subscriber that streams it."""

    def __init__(self, stack, sidecar, mode="stochastic", through=None, **options):
        self.sidecar, self.step = sidecar, 0
        self.masters = {"a": masters(*SHAPE), "b": masters(*SHAPE, seed=1)}
        dtype = np.float16 if mode == "fp16" else BF16
        self.targets = {name: np.zeros(SHAPE, dtype) for name in self.masters}
        self.publisher = stack.enter_context(unstick.Publisher(sidecar.address, mode=mode))
        options = {"name": "far", "transport": "stream", "deltas": "always"} | options
        address = (through or sidecar).address
        self.subscriber = stack.enter_context(unstick.Subscriber(address, **options))
        self.client = stack.enter_context(unstick.Client(sidecar.address))

    def publish(self):
        self.step += 1
        for one in self.masters.values():
            one += np.random.default_rng(self.step).choice(np.float32([-3e-7, 3e-7]), SHAPE)
        self.publisher.publish(self.masters, self.step)

    def load(self):
        """The bits that it took for each weight."""
        assert self.subscriber.load_into(self.targets).step == self.step
        served = fetch(self.sidecar)
        for name, target in self.targets.items():
            if isinstance(target, unstick.Shard):
                served[name], target = chunk(served[name], 1, 2, axis=1).data, target.data
            assert same(served[name], target)
        (status,) = (one for one in self.client.status().subscribers if one.name == "far")
        assert status.verification == "read-back"
        return 16 * status.bytes_streamed / status.bytes_delivered

    def sync(self):
        self.publish()
        return self.load()


@pytest.fixture
def sidecar(serve):
    return serve("--chunk-size", "65536")


@pytest.fixture
def follow(sidecar):
    with contextlib.ExitStack() as stack:
        yield lambda **options: Follower(stack, sidecar, **options)


@pytest.mark.parametrize(
    ("mode", "most"), [("stochastic", 1.3), ("held", 0.2), ("nearest", 0.2), ("fp16", 0.9)]
)
def test_a_small_step_takes_few_bits(follow, mode, most):
    far = follow(mode=mode)
    assert far.sync() == 16
    assert all(0 < far.sync() < most for _ in range(3))


def test_slices_with_strides_and_kept_tensors(follow):
    far = follow()
    far.targets["a"] = chunk(far.targets["a"], 1, 2, axis=1)
    far.targets["b"] = np.zeros(SHAPE[::-1], BF16).T
    far.masters["c"], far.targets["c"] = np.zeros(SHAPE), np.zeros(SHAPE)
    far.sync()
    far.masters["c"][3, 4] = 0.3
    assert far.sync() < 12


def test_the_base_is_kept_for_a_subscriber_that_skips_versions(follow):
    far = follow()
    far.sync()
    far.sync()
    for _ in range(5):
        far.publish()
    assert far.load() < 1.5


def test_a_base_that_is_gone_means_a_whole_load(sidecar, follow):
    far = follow()
    far.sync()  # It has not offered a base yet, so none is kept.
    for _ in range(3):
        far.publish()
    assert far.load() == 16
    assert far.sync() < 1.3
    sidecar.restart()
    assert far.sync() == 16


def test_a_tensor_that_was_touched_comes_whole(follow):
    far = follow()
    far.sync()
    far.targets["a"].view(np.uint16)[5, 5] ^= 1
    assert far.sync() == pytest.approx((16 + 1) / 2, abs=0.2)


@pytest.mark.parametrize("damage", [lambda code: code[:-1], lambda code: code[:99] + code[:98:-1]])
def test_a_damaged_delta_is_mended_by_a_whole_load(follow, monkeypatch, damage):
    far = follow()
    far.sync()
    patch = _native.patch
    monkeypatch.setattr(_native, "patch", lambda *all: patch(*all[:2], damage(all[2])))
    assert far.sync() == pytest.approx((1 + 16) / 2, abs=0.2)


def test_weights_that_another_sidecar_holds(serve, sidecar, follow):
    far = follow(through=serve("--join", sidecar.tcp, "--name", "other"))
    assert far.sync() == 16
    assert far.sync() < 1.3
    for _ in range(3):
        far.publish()
    assert far.load() < 2  # Its sidecar has kept the copy that it read.
    assert far.sync() < 1.3


def test_they_can_be_turned_off(sidecar, follow):
    far = follow(deltas="never")
    assert [far.sync(), far.sync()] == [16, 16]
    with pytest.raises(unstick.RefusedError, match="auto, always or never"):
        unstick.Subscriber(sidecar.address, deltas=True)


def test_a_slow_link_gets_them_by_itself(follow, monkeypatch):
    far = follow(deltas="auto")
    far.masters["c"], far.targets["c"] = masters(8, *SHAPE), np.zeros((8, *SHAPE), BF16)
    scatter = _native.scatter
    monkeypatch.setattr(_native, "scatter", lambda *all: (time.sleep(0.001), scatter(*all)))
    assert far.sync() == 16
    assert far.sync() < 1.3
