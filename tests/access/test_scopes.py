"""Every RPC and every HTTP route, with no token, a wrong one, and each scope."""

import base64
import contextlib
import http.client
import re
import socket
import ssl

import grpc
import pytest

from support.access import SCOPES, Secrets
from support.sidecar import ROOT, Sidecar
from support.web import ANY_PORT, port_of
from support.weights import masters, publish

ANY = set(SCOPES)
READERS = {"read", "read,publish", "admin"}
PUBLISHERS = {"publish", "read,publish", "admin"}
MAY = {
    "ClusterService/ConnectMember": READERS & PUBLISHERS,
    "ClusterService/ConnectSubscriber": READERS & PUBLISHERS,
    "ClusterService/ConnectRank": READERS & PUBLISHERS,
    "ControlService/AddEngine": {"admin"},
    "ControlService/AwaitEngines": PUBLISHERS,
    "ControlService/DeleteRun": {"admin"},
    "ControlService/FindSidecar": ANY,
    "ControlService/GetRun": READERS | PUBLISHERS,
    "ControlService/GetSidecar": ANY,
    "ControlService/GetStatus": ANY,
    "ControlService/ListRuns": ANY,
    "ControlService/ListVersions": ANY,
    "ControlService/PinVersion": PUBLISHERS,
    "ControlService/ReleaseDevice": PUBLISHERS,
    "ControlService/RemoveEngine": {"admin"},
    "ControlService/RollBack": PUBLISHERS,
    "ControlService/UnpinVersion": PUBLISHERS,
    "ControlService/WatchVersions": ANY,
    "StatsService/GetAlarms": ANY,
    "StatsService/GetStats": ANY,
    "StatsService/ReportMismatch": PUBLISHERS,
    "StatsService/ReportWait": PUBLISHERS,
    "WeightService/Publish": PUBLISHERS,
    "WeightService/Subscribe": READERS,
}
# From the sources, so that a new one is tested too, or fails for want of a row above.
RPCS = [
    f"{re.search(r'(?m)^service (.*) {', text)[1]}/{name}"
    for text in (path.read_text() for path in sorted(ROOT.glob("proto/unstick/v1/*.proto")))
    for name in re.findall(r"(?m)^ +rpc (\w+)", text)
]
ROUTES = re.findall(r'(?m)^    \{"(/[a-z/]*)", ', (ROOT / "bridge/web/routes.cc").read_text())
ROUTES += ["/assets/main.js"]
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
Code = grpc.StatusCode


class Guarded:
    def __init__(self, sidecar, secrets, tls):
        self.sidecar, self.tokens, self.tls = sidecar, secrets.tokens, tls
        self.trust = ssl.create_default_context(cafile=secrets.ca)
        options = [("grpc.enable_http_proxy", 0)]
        if tls:
            authority = grpc.ssl_channel_credentials(secrets.ca.read_bytes())
            self.channel = grpc.secure_channel(sidecar.tcp, authority, options)
        else:
            self.channel = grpc.insecure_channel(sidecar.tcp, options)

    def wrong_headers(self):
        admin = self.tokens["admin"]
        wrong = ["x" * len(admin), admin[:-1], admin + "x", admin.swapcase(), f"{admin} {admin}"]
        others = ["Bearer", admin, f"Token {admin}", f"Basic {admin}", basic(f"{admin}:")]
        return [None, *others, *(f"Bearer {token}" for token in wrong)]

    def call(self, path, header):
        """The code for one empty request. On the wire, every kind of call is a stream."""
        metadata = [("authorization", header)] if header else []
        call = self.channel.stream_stream(path)(iter([b""]), timeout=60, metadata=metadata)
        try:
            next(call, None)
            return Code.OK
        except grpc.RpcError as error:
            return error.code()
        finally:
            call.cancel()

    def get(self, path, header=None, method="GET"):
        place = "127.0.0.1", port_of(self.sidecar)
        if self.tls:
            connection = http.client.HTTPSConnection(*place, timeout=30, context=self.trust)
        else:
            connection = http.client.HTTPConnection(*place, timeout=30)
        with contextlib.closing(connection):
            connection.request(method, path, headers={"Authorization": header} if header else {})
            response = connection.getresponse()
            response.data = response.read()
            return response


def basic(pair):
    return f"Basic {base64.b64encode(pair.encode()).decode()}"


@pytest.fixture(scope="module", params=[True, False], ids=["tls", "plain"])
def server(request, tmp_path_factory):
    secrets = Secrets(tmp_path_factory.mktemp("secrets"))
    flags = secrets.flags if request.param else secrets.token_flags
    with Sidecar(tmp_path_factory.mktemp("s"), *flags, *ANY_PORT) as sidecar:
        publish(sidecar, {"w": masters(1000)})
        guarded = Guarded(sidecar, secrets, request.param)
        with guarded.channel:
            yield guarded


def test_the_lists_are_whole():
    assert sorted(RPCS) == sorted(MAY)
    assert {"/", "/metrics", "/api/history"} < set(ROUTES)


@pytest.mark.parametrize("rpc", RPCS)
def test_an_rpc_refuses_a_missing_or_wrong_token_and_takes_its_scopes(server, rpc):
    path = f"/unstick.v1.{rpc}"
    assert {server.call(path, one) for one in server.wrong_headers()} == {Code.UNAUTHENTICATED}
    codes = {scope: server.call(path, f"Bearer {token}") for scope, token in server.tokens.items()}
    assert {scope for scope in codes if codes[scope] != Code.PERMISSION_DENIED} == MAY[rpc]
    assert not {Code.UNAUTHENTICATED, Code.UNIMPLEMENTED} & set(codes.values())


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_refuses_a_missing_or_wrong_token_and_takes_any_other(server, route):
    for header in server.wrong_headers():
        response = server.get(route, header)
        assert (response.status, response.data[:13]) == (401, b"a known token")
        assert response.headers["WWW-Authenticate"].startswith("Basic ")
    assert server.get(route, method="HEAD").status == 401
    headers = [f"Bearer {token}" for token in server.tokens.values()]
    for header in [*headers, basic(f"anyone:{server.tokens['stats']}")]:
        assert server.get(route, header).status == 200


def test_reflection_needs_a_token_or_is_off(server):
    refusal = Code.UNAUTHENTICATED if server.tls else Code.UNIMPLEMENTED
    assert {server.call(REFLECTION, header) for header in server.wrong_headers()} == {refusal}
    if server.tls:
        assert server.call(REFLECTION, f"Bearer {server.tokens['stats']}") == Code.OK


def test_only_probes_need_no_token(server):
    health = "/grpc.health.v1.Health/Check"
    assert server.call(health, None) == (Code.UNAUTHENTICATED if server.tls else Code.OK)
    assert server.call(health, f"Bearer {server.tokens['stats']}") == Code.OK
    assert server.get("/healthz").data == b"ok\n"
    assert {server.get(path).status for path in ("/healthz/../metrics", "/nothing")} == {401}


def test_a_large_answer_gets_past_clients_that_stall_or_babble(server):
    with contextlib.ExitStack() as stack:
        for sent in (b"", b"\x16\x03\x01\x02\x00\x01", b"\x00" * 100):
            other = socket.create_connection(("127.0.0.1", port_of(server.sidecar)))
            stack.enter_context(other).sendall(sent)
        response = server.get("/assets/chart.min.js", f"Bearer {server.tokens['stats']}")
    assert len(response.data) == int(response.headers["Content-Length"]) > 100_000
