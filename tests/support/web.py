"""A coordinator's HTTP side, and a small run for it to show."""

import http.client
import urllib.parse
import uuid

import ml_dtypes
import numpy as np
from prometheus_client.parser import text_string_to_metric_families

from support import stats, weights

ANY_PORT = ("--http", "127.0.0.1:0")
# Markup, a script, an escape of Prometheus's, parts of a URL, and a turn of the text's direction.
ODD_NAME = '<img src=x onerror="window.ran=1"></select> a\\n",b="c"} 1 &run=x+%41#\u202eé'
SHAPES = {"model.layers.0.w": (64, 64), "model.layers.1.w": (64, 64)}


def port_of(server):
    return urllib.parse.urlsplit(server.url).port


def request(server, path, method="GET", **options):
    """The response, with its body as `data`."""
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(server.url).netloc, timeout=30)
    try:
        connection.request(method, path, **options)
        response = connection.getresponse()
        response.data = response.read()
        return response
    finally:
        connection.close()


class Metrics:
    """One scrape, as Prometheus's own Python client reads it."""

    def __init__(self, server):
        response = request(server, "/metrics")
        assert response.status == 200, response.data
        self.families = list(text_string_to_metric_families(response.data.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]
        series = {(one.name, *sorted(one.labels.items())) for one in self.samples}
        assert len(series) == len(self.samples), "Prometheus refuses a series that comes twice"

    def all(self, metric, **labels):
        return [
            one
            for one in self.samples
            if one.name == f"unstick_{metric}" and labels.items() <= one.labels.items()
        ]

    def __call__(self, metric, **labels):
        (only,) = self.all(metric, **labels)
        return only.value


def masters(step):
    """Each step moves them by a little less than a bf16 step."""
    return {
        name: weights.masters(*shape, seed=i)
        + np.float32(step * 1e-3) * weights.masters(*shape, seed=9 - i)
        for i, (name, shape) in enumerate(SHAPES.items())
    }


def targets():
    return {name: np.zeros(shape, ml_dtypes.bfloat16) for name, shape in SHAPES.items()}


def report(server, version, rollout_version, gap, run=""):
    """Ten tokens, to which the trainer gives log-probabilities that are `gap` higher."""
    stats.call(
        server,
        "ReportMismatch",
        run=run,
        id=uuid.uuid4().hex,
        trainer_version=version,
        rollout_versions=[rollout_version],
        temperature=1,
        lengths=[10],
        trainer_log_probs=[gap - 2] * 10,
        rollout_log_probs=[-2] * 10,
    )
