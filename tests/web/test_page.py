"""The status page, in a real Chromium."""

import contextlib
import json
import math
import re
import shutil
import signal
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest
from selenium import webdriver
from selenium.webdriver.support.select import Select

import unstick
from support import stats, web, weights
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import eventually
from support.web import ANY_PORT, ODD_NAME


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not chromium or not driver:
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in (
        "--headless",
        "--no-sandbox",  # Its sandbox does not start as root.
        "--disable-dev-shm-usage",
        "--disable-gpu",
        "--no-proxy-server",
        # The browser's own services get nowhere.
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")  # Also on the way to the driver.
        with webdriver.Chrome(options, webdriver.ChromeService(driver)) as started:
            yield started


class Page:
    def __init__(self, browser, server):
        self.browser, self.server = browser, server
        self.run = browser.execute_script

    def open(self, run=None):
        query = f"?{urllib.parse.urlencode({'run': run})}" if run else ""
        self.browser.get(self.server.url + query)
        self.shows("#link", "Live")

    def emulate(self, width=1280, scheme="light"):
        size = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        media = {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        self.browser.execute_cdp_cmd("Emulation.setEmulatedMedia", media)

    def texts(self, selector):
        """Of the matches that can be seen."""
        return self.run(
            """return [...document.querySelectorAll(arguments[0])]
                .filter((one) => one.checkVisibility()).map((one) => one.innerText)""",
            selector,
        )

    def shows(self, selector, text):
        try:
            eventually(lambda: any(text in one for one in self.texts(selector)))
        except AssertionError:
            pytest.fail(f"{selector} has {self.texts(selector)}, without {text!r}")

    def choose(self, name, value):
        options = Select(self.browser.find_element("id", name)).options
        next(one for one in options if one.get_attribute("value") == value).click()

    def chart(self, name):
        """What Chart.js has drawn, by label."""
        return self.run(
            """const chart = Chart.getChart(document.querySelector(`#${arguments[0]} canvas`));
            return Object.fromEntries((chart?.data.datasets ?? []).filter((one) => one.series)
                .map((one) => [one.series.label, one.data.map((at) => at?.x ? at.y : at)]));""",
            name,
        )

    def complaints(self):
        return [entry["message"] for entry in self.browser.get_log("browser")]

    def requests(self):
        events = [
            json.loads(one["message"])["message"] for one in self.browser.get_log("performance")
        ]
        sent = [one["params"] for one in events if one["method"] == "Network.requestWillBeSent"]
        return [one["request"]["url"] for one in sent if one["documentURL"].startswith("http")]


@pytest.fixture
def server(serve):
    return serve(*ANY_PORT, "--sample-every", "1")


@pytest.fixture
def page(browser, server):
    """Each test also shows that the console stays empty, and that no request goes elsewhere."""
    page = Page(browser, server)
    page.emulate()
    yield page
    browser.get("about:blank")
    complaints, requests = page.complaints(), page.requests()
    assert complaints == []
    assert requests
    assert [url for url in requests if not url.startswith(server.url)] == []


def test_a_browser_gives_the_token_as_a_password(browser, serve, secrets):
    page = Page(browser, serve(*ANY_PORT, *secrets.token_flags))
    weights.publish(page.server, web.masters(1))
    # In place of the dialog. The browser then remembers it.
    login = page.server.url.replace("//", f"//me:{secrets.tokens['stats']}@")
    browser.get(f"{login}metrics")
    page.open()
    page.shows("#headline", "Version 1")
    browser.get("about:blank")
    page.complaints(), page.requests()  # They are not the next test's.


def test_it_follows_a_run_from_nothing(page, server):
    page.open()
    page.shows("#no-run", "No runs yet")
    with (
        unstick.Publisher(server.address) as publisher,
        unstick.Subscriber(server.address, name="fast") as fast,
        unstick.Subscriber(server.address, name="slow") as slow,
    ):
        publisher.publish(web.masters(1), 10)
        slow.load_into(web.targets())
        page.shows("#headline", "Version 1")
        page.shows("#delivered", "This is the base version")
        page.shows("#mismatch", "No log-probabilities have been reported")

        for version in (2, 3):
            publisher.publish(web.masters(version), 10 * version)
            web.report(server, version, version, gap=2**-6)
            fast.load_into(web.targets())
        web.report(server, 3, 1, gap=0.5)
        page.shows("#headline", "Version 3")
        page.shows("#summary-sync", "1 of 2 hold the current version")
        behind, ahead = page.texts("#holders tbody tr")
        for part in ("slow", "version 1", "2 versions, 20 steps", "Has not asked for version 3"):
            assert part in behind
        for part in ("fast", "version 3", "read-back", "Up to date"):
            assert part in ahead

        eventually(lambda: len(page.chart("mismatch")) == 2)
        page.choose("mismatch-figure", "multiplicative_error")
        assert page.chart("mismatch") == {
            "Lag 0": [None, *[pytest.approx(math.exp(2**-6))] * 2],
            "Lag 2": [None, None, pytest.approx(math.exp(0.5))],
        }
        versions = stats.stats(server, first=2, detail="DETAIL_LAYERS")
        assert page.chart("delivered") == {
            "Served": [None, *(one.model.update_delivered for one in versions)],
            "Nearest rounding": [None, *(one.model.update_delivered_nearest for one in versions)],
        }
        assert page.chart("layers") == {
            "Served": [layer.sticking.stuck for layer in versions[-1].layers],
            "Nearest rounding": [layer.sticking.stuck_nearest for layer in versions[-1].layers],
        }
        assert page.chart("stages")["Ingest"][1:] == [one.stages.ingest for one in versions]
        page.browser.find_element("css selector", "#delivered summary").click()
        page.shows("#delivered tbody tr", "% ± ")
        assert page.texts("#delivered tbody th") == ["3", "2", "1"]
        assert page.texts("#alarms article") == []


def test_it_says_why_anyone_waits(page, server):
    tensors = {name: weights.masters(*shape) for name, shape in SHAPES.items()}
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor())
        engine = ScriptedEngine()
        stack.callback(engine.stop)
        server.cli("engines", "add", engine.url, "--name", "e")
        first, second = (
            stack.enter_context(unstick.Publisher(server.address, rank=rank, world_size=2))
            for rank in range(2)
        )
        waiting = pool.submit(first.publish, tensors, 7)
        page.open()
        page.shows("#trainer", "Step 7 waits for rank 1")
        page.shows("#headline", "No version yet")
        page.shows("#holders", "Waits for its first version")
        engine.faults[0] = "fails midway"
        assert second.publish(tensors, 7) == waiting.result()
        page.shows("#holders", "out of memory")


def test_it_shows_pauses_waits_and_spacing(page, server):
    tensors = {name: weights.masters(*shape) for name, shape in SHAPES.items()}
    with contextlib.ExitStack() as stack:
        engine = ScriptedEngine()
        stack.callback(engine.stop)
        server.cli("engines", "add", engine.url, "--name", "e", "--serve-share", 1 - 1e-8)
        weights.publish(server, tensors, 1)
        server.cli("engines", "wait")
        weights.publish(server, tensors, 2)
        server.cli("engines", "wait")
        weights.publish(server, tensors, 3)
        page.open()
        page.shows("#holders", "Serves its share of the time")
        page.shows("#stages", "At version 2 the trainer waited for engine e")
        (second,) = stats.stats(server, first=2, last=2)
        chart = page.chart("stages")
        assert chart["Paused"][1:] == [second.stages.paused, None]
        assert chart["Waited"][1:] == [second.stages.waited, None]


def test_it_says_what_is_noise_who_is_waited_for_and_which_sidecar_is_lost(page, server, serve):
    start = weights.masters(1000)
    with unstick.Publisher(server.address) as publisher:
        for step in (0, 1):
            publisher.publish({"w": start + 1e-7 * step}, step)
        page.open()
        page.shows("#summary-sticking", "the figure is all noise")

        def shows_the_wait():
            wait = {"version": 2, "seconds": 5, "waited_for": "engine e", "ongoing": True}
            stats.call(server, "ReportWait", **wait)
            return any("has waited 5 s for engine e" in one for one in page.texts("#alarms dd"))

        eventually(shows_the_wait)
    serve("--join", server.address, "--name", "k").stop(signal.SIGKILL)
    page.shows("#alarms h3", "A sidecar is lost: k")
    assert page.texts("#summary-sync .badge") == ["1 alarm"]
    assert web.Metrics(server)("alarms", kind="sidecar_lost") == 1


def test_a_row_says_how_its_slices_arrive(page):
    page.open()
    rows = [{"name": "a", "slices_stored": True}, {"name": "b", "slices_staged": "no room"}]
    text = page.run(
        """return import("./assets/holders.js").then(({ holdersOf, holderTable }) => {
            const table = holderTable(holdersOf({ subscribers: arguments[0] }, 0), 0);
            return table.filter(Boolean).map((one) => one.textContent).join();
        })""",
        [row | {"connected": True} for row in rows],
    )
    assert "Its slices arrive at each commit" in text
    assert "Its slices are fetched at each load: no room" in text


def test_alarms_and_odd_names_are_text_at_any_width_and_in_the_dark(page, server):
    run = ODD_NAME + "x" * 300
    tensors = {f"{ODD_NAME}.layers.0.w": weights.masters(64, 64)}
    with (
        unstick.Publisher(server.address, run=run) as publisher,
        unstick.Subscriber(server.address, run=run, name=run) as subscriber,
    ):
        publisher.publish(tensors, 0)
        subscriber.load_into({name: one.astype(weights.BF16) for name, one in tensors.items()})
        for step in range(1, 12):
            publisher.publish(tensors, step)
        weights.publish(server, web.masters(1), run="quiet")

        page.open()
        page.shows("#alarms", "2 alarms in other runs")
        assert page.texts("#summary .badge.bad") == []
        page.choose("run", run)
        page.shows("#alarms h3", f"A subscriber is lagging: {run}")
        page.browser.refresh()
        for alarm in stats.alarms(server).alarms:
            for text in (alarm.seen, alarm.cause, alarm.fix):
                page.shows("#alarms dd", re.split(r"`|\d+ (?:s|min)\b", text)[0])  # Clocks run on.
        assert page.texts("#summary .badge") == ["1 alarm", "1 alarm", "No data"]
        assert page.texts("#holders tbody bdi") == [run]
        page.choose("layer-figure", "on_grid")
        page.browser.find_element("css selector", "#layers summary").click()
        page.shows("#layers tbody th", ODD_NAME)
        assert page.run("return [window.ran, document.images.length]") == [None, 1]

        colors = """const [chart] = Object.values(Chart.instances);
            return [getComputedStyle(document.body).color, chart.data.datasets[0].borderColor]"""
        light = page.run(colors)
        page.emulate(width=360, scheme="dark")
        eventually(lambda: not set(light) & set(page.run(colors)))
        fits = "const all = document.documentElement; return all.scrollWidth <= all.clientWidth"
        eventually(lambda: page.run(fits))

        nodes = page.browser.execute_cdp_cmd("Accessibility.getFullAXTree", {})["nodes"]
        roles = ("combobox", "link", "image", "heading")
        controls = [one for one in nodes if not one["ignored"] and one["role"]["value"] in roles]
        assert len(controls) > 10
        assert all(one["name"]["value"] for one in controls)


def test_it_says_when_weights_cannot_be_written(page, server, tmp_path):
    server.flags += ("--weights-dir", tmp_path / "weights")
    server.restart()
    (tmp_path / "weights").rmdir()
    (tmp_path / "weights").touch()
    weights.publish(server, web.masters(1))
    page.open()
    page.shows("#sidecars", "version 1 is NOT on disk")


def test_it_says_when_the_coordinator_is_gone_and_goes_on_when_it_is_back(page, server):
    weights.publish(server, web.masters(1))
    page.open(run="later")
    page.shows("#no-run", "There is no run named “later” yet")
    page.choose("run", "default")
    page.shows("#headline", "Version 1")
    assert page.complaints() == []

    assert server.stop() == 0
    page.shows("#outage", "The coordinator is not answering")
    page.shows("#headline", "Version 1")
    server.flags = ("--http", f"127.0.0.1:{web.port_of(server)}")
    server.start()
    page.shows("#trainer", "its weights are gone")
    assert page.texts("#outage") == []
    assert all("net::ERR_" in one for one in page.complaints())
