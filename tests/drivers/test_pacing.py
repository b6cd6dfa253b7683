"""An engine serves its share of the time, unless somebody waits; and whose time went where."""

import csv
import threading
import time
from datetime import datetime, timedelta, timezone

import grpc
import pytest
import torch

import unstick
from support import stats, web
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import eventually

# After any pause, the next update is then hours away.
NEARLY_ALWAYS = 1 - 1e-8


def test_an_engine_serves_its_share_between_updates_and_keeps_finishing_them(client, toy, publish):
    pauses, resumes = [], []
    engine = toy(on_load=lambda: time.sleep(0.1))
    for path, times in (("/sleep", pauses), ("/wake_up", resumes)):
        route = engine.routes[path]
        engine.routes[path] = lambda b, r=route, t=times: t.append(time.monotonic()) or r(b)
    assert client.add_engine(engine.url).serve_share == 0.75
    steps = iter(range(1, 1 << 30))
    eventually(lambda: publish(next(steps)) and len(resumes) >= 4)
    for i in range(3):
        assert pauses[i + 1] - resumes[i] >= 3 * (resumes[i] - pauses[i])

    served = publish(next(steps))
    eventually(lambda: client.engines()[0].serving == client.status().current)
    assert engine.holds(served)


@pytest.mark.parametrize("waiter", ["python", "command"])
def test_spacing_is_shown_and_ends_when_somebody_waits(sidecar, client, toy, publish, waiter):
    spaced, eager = toy(), toy()
    publish(1)
    sidecar.cli("engines", "add", spaced.url, "--name", "a", "--serve-share", NEARLY_ALWAYS)
    client.add_engine(eager.url, name="b", serve_share=0)
    client.wait_for_engines()
    for step in range(2, 9):
        served = publish(step)
        eventually(lambda step=step: client.engines()[1].serving == step)
    status = client.engines()[0]
    assert (status.state, status.serving, status.loads, spaced.paused) == ("serving", 1, 1, False)
    assert status.spaced_until > datetime.now(timezone.utc) + timedelta(hours=1)
    assert "next update in" in sidecar.cli("engines", "list")
    assert [one["serve_share"] for one in sidecar.json("engines", "list")] == [NEARLY_ALWAYS, 0]

    if waiter == "python":
        client.wait_for_engines()
    else:
        sidecar.cli("engines", "wait")
    assert (spaced.label, client.engines()[0].loads) == ("8", 2)
    assert spaced.holds(served)
    assert client.waited_for() == "engine a"


def test_an_engine_that_serves_its_share_is_not_lagging(serve, toy, publish):
    server = serve("--alarm-lag-seconds", "0.2")
    publish(1, to=server)
    with (
        unstick.Client(server.address) as client,
        unstick.Subscriber(server.address, name="idle"),
    ):
        client.add_engine(toy().url, serve_share=NEARLY_ALWAYS)
        client.wait_for_engines()
        publish(2, to=server)
        eventually(lambda: client.engines()[0].lag.seconds > 0.5)
        # Each step's masters are unrelated to the last's.
        found = [one for one in client.alarms() + client.notes() if one.name != "new_base"]
        assert [one.subject for one in found] == ["idle"]


def test_a_restarted_engine_is_not_kept_waiting(client, toy, publish):
    engine = toy()
    served = publish(1)
    client.add_engine(engine.url, serve_share=NEARLY_ALWAYS)
    client.wait_for_engines()
    engine.stop()
    engine.start()
    eventually(lambda: client.engines()[0].loads == 2)
    assert engine.holds(served)


@pytest.mark.parametrize("share", [1, -0.1, float("nan")])
def test_a_share_out_of_range_is_refused(sidecar, client, toy, share):
    url = toy().url
    assert "from 0 to below 1" in sidecar.fails("engines", "add", url, f"--serve-share={share}")
    with pytest.raises(unstick.RefusedError, match="serve_share must be from 0 to below 1"):
        client.add_engine(url, serve_share=share)


def test_a_trainer_cuts_spacing_short_only_when_it_must_and_its_wait_is_shown(serve, toy):
    server = serve(*web.ANY_PORT)
    engine = toy(on_load=lambda: time.sleep(0.2))
    model = torch.nn.ParameterDict({name: torch.randn(shape) for name, shape in SHAPES.items()})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with (
        unstick.attach(model, optimizer, address=server.address, max_ahead=2) as bridge,
        unstick.Client(server.address) as client,
    ):
        client.add_engine(engine.url, name="gen", serve_share=NEARLY_ALWAYS)
        bridge.wait_for_engines()
        labels = []
        for _ in range(3):
            optimizer.step()
            labels.append(engine.label)
        assert labels == ["1", "1", "4"]

        figures = eventually(lambda: "stages/waited" in (found := client.stats()) and found)
        assert figures["stages/paused"] >= 0.2
        assert figures["stages/waited"] >= 0.2
        assert all(isinstance(value, int | float) for value in figures.values())
        assert [client.waited_for(v) for v in (2, 3, 4)] == [None, None, "engine gen"]

        times = {stage: figures[f"stages/{stage}"] for stage in ("paused", "waited")}
        assert server.json("stats")["stages"].items() >= times.items()
        assert server.json("stats")["stages"]["waited_for"] == "engine gen"
        (row,) = csv.DictReader(server.cli("stats", "--csv").splitlines())
        assert float(row["paused_seconds"]) == pytest.approx(times["paused"])
        assert row["waited_for"] == "engine gen"
        words = " ".join(server.cli("stats").split())
        assert "PAUSED WAITED FOR" in words
        assert f"{1000 * times['waited']:.1f} engine gen" in words
        metrics = web.Metrics(server)
        assert {s: metrics("stage_seconds", stage=s) for s in times} == pytest.approx(times)
        assert metrics("waited_for_info", who="engine gen") == 1

        optimizer.step()
        assert (bridge.wait_for_engines(), engine.label) == (5, "5")


def test_a_version_keeps_its_longest_wait_and_bad_reports_are_refused(sidecar, client, publish):
    publish(1)
    for seconds, who in ((1, "a"), (3, "b"), (2, "c")):
        stats.call(sidecar, "ReportWait", version=1, seconds=seconds, waited_for=who)
    assert (client.stats()["stages/waited"], client.waited_for()) == (3, "b")
    for change, cause in (
        ({"seconds": float("nan")}, "the wait must be"),
        ({"version": 2}, "has no version 2"),
        ({"waited_for": "x" * 1001}, "more than 1000 bytes"),
        ({"identity": {"ledger_id": "another"}}, "is not run 'default'"),
    ):
        with pytest.raises(grpc.RpcError, match=cause):
            stats.call(sidecar, "ReportWait", **{"version": 1, "seconds": 9} | change)


class Sglang(ScriptedEngine):
    """The calls of the folder route. A drain lasts until `idle` is set."""

    def __init__(self):
        super().__init__()
        self.idle, self.modes = threading.Event(), []
        self.routes = {
            "/v1/models": lambda _: {"data": [{"owned_by": "sglang"}]},
            "/server_info": lambda _: {"version": "1.0.0", "admin_api_key": "key"},
            "/model_info": lambda _: {"weight_version": self.label},
            "/ready": lambda _: (503 if self.paused else 200, {}),
            "/plugin_weight_update": lambda _: self.idle.wait(60) and (400, {}),
            "/pause_generation": self._pause,
            "/continue_generation": lambda _: setattr(self, "paused", False),
            "/flush_cache": lambda _: {},
            "/update_weights_from_disk": lambda _: {"success": True},
            "/update_weight_version": self._label,
        }

    def _pause(self, body):
        self.paused = True
        self.modes.append(body["mode"])

    def _label(self, body):
        self.label = body["new_version"]
        return {"success": True}


def test_sglang_goes_on_serving_if_its_drain_outlasts_the_timeout(client, publish, tmp_path):
    engine = Sglang()
    try:
        engine.idle.set()
        publish(1)
        client.add_engine(engine.url, folder=tmp_path / "w", timeout=2, api_key="key")
        client.wait_for_engines()
        engine.idle.clear()
        publish(2)
        status = eventually(lambda: (one := client.engines()[0]).state == "failed" and one)
        assert "version 2 was not loaded: its running requests did not finish" in status.error
        assert (status.serving, engine.paused, engine.label) == (1, False, "1")

        engine.idle.set()
        assert client.wait_for_engines()[0].serving == 2
        assert engine.modes == ["in_place", "in_place"]
    finally:
        engine.idle.set()
        engine.stop()


def test_a_pause_that_took_effect_but_never_answered_is_ended(client, toy, publish):
    engine, drained = toy(), threading.Event()
    served = publish(1)
    client.add_engine(engine.url, timeout=2, serve_share=NEARLY_ALWAYS)
    client.wait_for_engines()
    engine.routes["/sleep"] = lambda _: setattr(engine, "paused", True) or drained.wait(60)
    publish(2)
    with pytest.raises(unstick.DeadlineError):
        client.wait_for_engines(timeout=0)
    status = eventually(lambda: (one := client.engines()[0]).state == "failed" and one)
    assert (status.serving, engine.paused) == (1, False)
    assert engine.holds(served)
    # A caller that has given up earns no further pause. A retry would be due after half a
    # second, so by the look after that the driver has decided against it.
    later = status.last_seen + timedelta(seconds=1)
    eventually(lambda: client.engines()[0].last_seen > later)
    calls = [call.split("?")[0] for call in engine.calls]
    assert (engine.paused, calls.count("/sleep"), calls[-1]) == (False, 2, "/wake_up")

    drained.set()
    assert client.wait_for_engines()[0].serving == 2
    assert not any("abort" in call for call in engine.calls)
