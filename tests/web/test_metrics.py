"""/metrics, read by Prometheus's own parser."""

import contextlib
import math
import re
import time

import numpy as np
import pytest

import unstick
from support import stats, web, weights
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import ROOT, eventually
from support.web import ANY_PORT, ODD_NAME, Metrics


@pytest.fixture
def server(serve):
    return serve(*ANY_PORT, "--sample-every", "1")


def test_a_coordinator_with_nothing(serve):
    metrics = Metrics(serve(*ANY_PORT, command="coordinator"))
    assert metrics("alarms_standing") == 0
    assert not metrics.all("version")
    assert [one.value for one in metrics.all("metrics_left_out")] == [0] * 4


def as_floats(served):
    bits = np.concatenate([served[name].ravel() for name in web.SHAPES])
    return bits.view(weights.BF16).astype(np.float64)


def test_the_values_are_those_of_the_run(server):
    with (
        unstick.Publisher(server.address) as publisher,
        unstick.Subscriber(server.address, name="a", rank=0, world_size=2) as slow,
        unstick.Subscriber(server.address, name="a", rank=1, world_size=2) as fast,
    ):
        publisher.publish(web.masters(10), 10)
        base = as_floats(weights.fetch(server))
        slow.load_into(web.targets())
        publisher.publish(web.masters(11), 11)
        web.report(server, 2, 1, gap=0.5)
        before = time.time() - 0.001  # The commit's time is cut to milliseconds.
        publisher.publish(web.masters(13), 13)
        fast.load_into(web.targets())
        web.report(server, 3, 3, gap=0.25)
        web.report(server, 3, 0, gap=0.125)
        eventually(lambda: Metrics(server).all("stage_seconds", stage="verify"))
        metrics = Metrics(server)
        served = as_floats(weights.fetch(server))

    assert (metrics("version", run="default"), metrics("step")) == (3, 13)
    assert metrics("version_bytes") == 2 * served.size
    assert before <= metrics("commit_timestamp_seconds") <= time.time()
    assert metrics("publishers_connected") == metrics("weights_held") == 1

    first, last = (np.concatenate(list(web.masters(s).values()), None) for s in (10, 13))
    moved = last.astype(np.float64) - first
    delivered = (served - base) @ moved / (moved @ moved)
    assert metrics("model_update_delivered") == pytest.approx(delivered, rel=1e-6)

    for lag, version, gap in [("0", 3, 0.25), ("1", 2, 0.5), ("unknown", 3, 0.125)]:
        assert metrics("mismatch_k3", lag=lag) == pytest.approx(math.exp(gap) - gap - 1)
        assert metrics("mismatch_version", lag=lag) == version

    of_a = {"kind": "subscriber", "name": "a"}
    assert metrics("subscriber_version", **of_a) == metrics("subscriber_read_back", **of_a) == 1
    assert metrics("subscriber_connected", **of_a) == 2
    assert metrics("subscriber_lag_versions", **of_a) == metrics("largest_lag_versions") == 2
    assert metrics("subscriber_lag_steps", **of_a) == 3
    assert metrics("stage_seconds", stage="ingest") == pytest.approx(
        stats.stats(server)[0].version.ingest_seconds
    )
    eventually(lambda: Metrics(server)("sidecar_memory_used_bytes") >= 2 * served.size)
    eventually(lambda: not Metrics(server).all("subscriber_version"))

    labels = {label for one in metrics.samples for label in one.labels}
    assert labels == {"run", "kind", "name", "lag", "stage", "sidecar", "what", "release"}
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))
    for name in {one.name.removeprefix("unstick_") for one in metrics.samples}:
        assert name in documented or re.match("model_|mismatch_", name)


def test_alarms_are_counted_by_run_and_kind_and_names_stay_text(serve):
    server = serve(*ANY_PORT, "--name", ODD_NAME)
    weights.publish(server, web.masters(1), run="healthy")
    with (
        unstick.Publisher(server.address, run=ODD_NAME) as publisher,
        unstick.Subscriber(server.address, run=ODD_NAME, name=ODD_NAME) as subscriber,
    ):
        for step in range(1, 9):
            publisher.publish(web.masters(0), step)
            subscriber.load_into(web.targets())
        metrics = Metrics(server)
    standing = [one.labels for one in metrics.all("alarms") if one.value]
    assert standing == [{"run": ODD_NAME, "kind": "masters_frozen"}]
    assert metrics("alarms", run="healthy", kind="masters_frozen") == 0
    assert metrics("alarms_standing") == 1
    assert metrics("subscriber_version", run=ODD_NAME, name=ODD_NAME) == 8
    assert metrics("sidecar_up", sidecar=ODD_NAME) == 1


def test_an_engine(server):
    engine = ScriptedEngine()
    with contextlib.ExitStack() as stack:
        stack.callback(engine.stop)
        server.cli("engines", "add", engine.url, "--name", "e")
        weights.publish(server, {name: weights.masters(*shape) for name, shape in SHAPES.items()})
        server.cli("engines", "wait")
        metrics = Metrics(server)
    assert metrics("subscriber_version", kind="engine", name="e") == 1
    assert metrics("subscriber_lag_versions", kind="engine", name="e") == 0


def test_labels_are_bounded_and_a_cut_is_told(server):
    small = {"w": weights.masters(8)}
    for number in range(33):
        weights.publish(server, small, run=f"run-{number}")
    with contextlib.ExitStack() as stack:
        publisher = stack.enter_context(unstick.Publisher(server.address))
        publisher.publish(web.masters(1), 1)
        last = stack.enter_context(unstick.Subscriber(server.address, name="z"))
        last.load_into(web.targets())
        for step in range(2, 21):
            publisher.publish(web.masters(step), step)
        for number in range(66):
            one = stack.enter_context(unstick.Subscriber(server.address, name=f"s{number}"))
            one.load_into(web.targets())
        for lag in range(19):
            web.report(server, 20, 20 - lag, gap=0)
        metrics = Metrics(server)
    cut = {one.labels["what"]: one.value for one in metrics.all("metrics_left_out")}
    assert cut == {"runs": 2, "subscribers": 3, "lags": 3, "sidecars": 0}
    runs = {one.labels["run"] for one in metrics.all("version")}
    assert runs == {"default", *(f"run-{number}" for number in range(2, 33))}
    assert len(metrics.all("subscriber_version")) == 64
    assert {one.labels["lag"] for one in metrics.all("mismatch_k3")} == set(map(str, range(16)))
    assert not metrics.all("subscriber_version", name="z")
    assert metrics("subscribers", run="default") == 67
    assert metrics("largest_lag_versions", run="default") == 19
