"""`attach(http=)` has the job's own sidecars serve the page."""

import re
import types

import pytest

import unstick
from support import toy, training
from support.web import Metrics


def attach(**options):
    model = toy.Toy()
    return unstick.attach(model, training.adam(model), **options)


def test_it_prints_where(capfd):
    with attach(http="127.0.0.1:0") as bridge:
        version = bridge.publish()
        (url,) = re.findall(r"the status page is at (\S+)", capfd.readouterr().err)
        assert Metrics(types.SimpleNamespace(url=url))("version") == version


def test_refusals(short_path):
    with pytest.raises(unstick.UnavailableError, match="--http must be HOST:PORT"):
        attach(http="7317")
    with pytest.raises(unstick.RefusedError, match="http= is for sidecars that attach starts"):
        attach(http="127.0.0.1:0", address=f"unix:{short_path}/none")
