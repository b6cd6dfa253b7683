"""Sockets in folders whose names mean something in a URI."""

import pytest

import unstick
from support.sidecar import Sidecar, fails
from support.weights import fetch, masters


@pytest.mark.parametrize("name", ["lr=1e-6,bs=32", "a b%2C?x#y", "é;[x]@:,"])
def test_clients_and_members_connect(serve, short_path, name):
    with Sidecar(short_path / name) as head:
        member = serve("--join", head.address)
        with unstick.Publisher(head.address, transport="shared") as publisher:
            assert publisher.publish({"w": masters(9)}, 1) == 1
            assert fetch(member).keys() == {"w"}
            head.restart()
            assert publisher.publish({"w": masters(9)}, 2) == 2
        assert len(head.json("versions")) == 2


def test_a_comma_that_cannot_be_got_round_is_named(short_path, monkeypatch):
    monkeypatch.setenv("UNSTICK_RUNTIME_DIR", str(short_path / "no/such"))
    address = f"unix:{short_path}/a,b"
    assert "has a comma" in fails("status", "--address", address)
    with pytest.raises(unstick.RefusedError, match="has a comma"):
        unstick.Client(address)
