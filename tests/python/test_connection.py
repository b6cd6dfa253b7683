"""Finding the sidecar, losing it, and reading its control plane."""

import itertools
import os

import numpy as np
import pytest

import unstick
from support.sidecar import eventually
from support.weights import BF16, masters

W = masters(3000)


def test_addresses(sidecar, monkeypatch):
    with unstick.Publisher(sidecar.tcp) as publisher:
        assert publisher.transport == "shared"
        publisher.publish({"w": W}, 1)
    monkeypatch.setenv("UNSTICK_ADDRESS", sidecar.address)
    with unstick.Client() as client:
        assert client.versions() == [1]
    for address in ["localhost", "http://localhost:1", "unix:", "localhost:65536"]:
        with pytest.raises(unstick.RefusedError, match="is not an address"):
            unstick.Client(address)


def test_no_sidecar_at_the_address(short_path):
    with pytest.raises(unstick.UnavailableError, match=f"no sidecar answered at unix:{short_path}"):
        unstick.Client(f"unix:{short_path}/nobody", connect_timeout=0.1)


def test_the_warning_of_streaming_points_at_the_caller(sidecar):
    os.unlink(sidecar.address.removeprefix("unix:") + ".fd")
    with pytest.warns(unstick.UnstickWarning, match="streamed over gRPC") as caught:
        publisher = unstick.Publisher(sidecar.address)
    assert caught.pop(unstick.UnstickWarning).filename == __file__
    with publisher:
        assert (publisher.publish({"w": W}, 1), publisher.transport) == (1, "stream")


def test_a_closed_client_says_so(sidecar):
    with unstick.Publisher(sidecar.address) as publisher, unstick.Client(sidecar.address) as client:
        pass
    for call in (lambda: publisher.publish({"w": W}, 1), client.versions):
        with pytest.raises(unstick.UnstickError, match="closed"):
            call()


def test_a_thousand_syncs_leak_nothing_and_are_listed_and_watched_in_order(sidecar):
    target = {"w": np.zeros(W.shape, BF16)}
    with (
        unstick.Publisher(sidecar.address) as trainer,
        unstick.Subscriber(sidecar.address) as engine,
        unstick.Client(sidecar.address) as client,
    ):

        def sync(steps):
            for step in steps:
                assert trainer.publish({"w": W}, step) == engine.load_into(target) == step
            return sidecar.memory("VmRSS")

        def descriptors():
            return sidecar.descriptors(), len(os.listdir("/proc/self/fd"))

        memory, before = sync(range(1, 101)), descriptors()
        assert sync(range(101, 1101)) - memory < 2 << 20
        # Those of earlier tests may close meanwhile, and each health check opens one for a moment.
        eventually(lambda: max(np.subtract(descriptors(), before)) <= 0)

        assert client.versions() == list(range(1, 1101))
        assert [v["version"] for v in sidecar.json("versions")] == list(range(1, 1101))
        assert list(itertools.islice(client.watch(after=50), 1050)) == list(range(51, 1101))
        watch = client.watch(timeout=120)
        assert next(watch) == 1100
        trainer.publish({"w": W}, 0)
        assert next(watch) == 1101
        with pytest.raises(unstick.DeadlineError, match="publishers of run 'default'"):
            next(client.watch(after=1101, timeout=0.1))
