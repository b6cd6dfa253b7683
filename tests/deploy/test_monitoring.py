"""The alert rules and the dashboard, against a real coordinator and a real Prometheus."""

import contextlib
import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request
from pathlib import Path

import yaml

import unstick
from support import web
from support.containers import DEPLOY, make_secrets, require, tool
from support.sidecar import eventually

FOLDER = DEPLOY / "monitoring"
DASHBOARD = json.loads((FOLDER / "dashboard.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
RULES = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
TESTS = Path(__file__).with_name("alerts_test.yml")


def filled(query, instance="a"):
    """As Grafana sends it."""
    values = {"instance": instance, "run": "default", "__rate_interval": "1m"}
    return re.sub(r"\$(\w+)", lambda found: values[found[1]], query)


@contextlib.contextmanager
def frozen_run(server):
    with (
        unstick.Publisher(server.address) as publisher,
        unstick.Subscriber(server.address, name="engine") as subscriber,
    ):
        for step in range(1, 9):
            publisher.publish(web.masters(min(step, 2)), step)
            subscriber.load_into(web.targets())
        web.report(server, 8, 8, gap=0.01)
        yield


def test_the_rules():
    tool("promtool", "test", "rules", TESTS)
    groups = yaml.safe_load(TESTS.read_text())["tests"]
    cases = [case for group in groups for case in group["alert_rule_test"]]
    for fires in (True, False):
        tested = {case["alertname"] for case in cases if ("exp_alerts" in case) == fires}
        assert tested == {rule["alert"] for rule in RULES}


def test_promtool_parses_the_dashboard(tmp_path):
    rules = [{"record": f"q{n}", "expr": filled(one["expr"])} for n, one in enumerate(TARGETS)]
    (tmp_path / "rules").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    assert f"{len(TARGETS)} rules found" in tool("promtool", "check", "rules", tmp_path / "rules")


def unknown_names(metrics, query, text=""):
    """What a query and its legend or annotations name, and the coordinator does not export."""
    unknown, labels = [], set()
    for metric, matchers in re.findall(r"\bunstick_(\w+)(?:\{(.*?)\})?", query):
        series = [{"job": "", "instance": ""} | one.labels for one in metrics.all(metric)]
        unknown += [] if series else [metric]
        labels.update(*series)
        for label, values in re.findall(r'(\w+)[=!~]+"(.*?)"', matchers):
            exported = {one[label] for one in series if label in one}
            named = {value for value in values.split("|") if not value.startswith("$")}
            unknown += sorted(named - exported) if exported else [label]
    named = re.findall(r"\{\{ ?(?:\$labels\.)?(\w+) ?\}\}", text)
    for group in re.findall(r"(?:by|without|on|ignoring) \((.*?)\)", query):
        named += group.split(", ")
    named += re.findall(r"^label_values\(.*, (\w+)\)$", query)
    return unknown + [label for label in named if label not in labels | {"job", "instance"}]


def test_every_metric_and_label_is_exported(serve):
    server = serve(*web.ANY_PORT, "--sample-every", "1")
    with frozen_run(server):
        eventually(lambda: web.Metrics(server).all("model_stuck"))
        eventually(lambda: web.Metrics(server).all("mismatch_k3"))
        metrics = web.Metrics(server)
    uses = [(one["expr"], one["legendFormat"]) for one in TARGETS]
    uses += [(one["expr"], json.dumps(one["annotations"])) for one in RULES]
    uses += [(one["query"], "") for one in DASHBOARD["templating"]["list"]]
    assert {use: names for use in uses if (names := unknown_names(metrics, *use))} == {}

    wrong = 'sum by (a) (unstick_b + unstick_alarms{c="",kind=~"d|wrong_weights"})'
    assert sorted(unknown_names(metrics, wrong, "{{e}}")) == list("abcde")


def test_a_real_prometheus_scrapes_alerts_and_answers_the_dashboard(serve, tmp_path):
    require("prometheus")
    folder = make_secrets(tmp_path / "secrets", "localhost")
    access = [f"--tls-cert={folder}/tls.crt", f"--tls-key={folder}/tls.key"]
    server = serve(*web.ANY_PORT, "--sample-every", "1", *access, f"--tokens-file={folder}/tokens")
    instance = urllib.parse.urlsplit(server.url).netloc
    shutil.copy(FOLDER / "alerts.yml", folder)
    config = (FOLDER / "prometheus.yml").read_text()
    config = config.replace("coordinator:7317", instance).replace("15s", "1s")
    (folder / "prometheus.yml").write_text(config)
    tool("promtool", "check", "config", folder / "prometheus.yml")

    flags = [f"--config.file={folder}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        command = ["prometheus", *flags, "--web.listen-address=127.0.0.1:0"]
        stack.callback(stack.enter_context(subprocess.Popen(command, stderr=log)).kill)
        stack.enter_context(frozen_run(server))
        eventually(lambda: "ready to receive" in (tmp_path / "log").read_text())
        listening = r'"Listening on" address=(\S+)'
        address = eventually(lambda: re.search(listening, (tmp_path / "log").read_text()))[1]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask(query):
            url = f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
            with opener.open(url, timeout=30) as response:
                return json.load(response)["data"]["result"]

        assert eventually(lambda: ask("up"))[0]["value"][1] == "1"
        eventually(lambda: ask('ALERTS{alertname="UnstickAlarm",kind="masters_frozen"}'))
        for target in TARGETS:
            eventually(lambda target=target: ask(filled(target["expr"], instance)))
