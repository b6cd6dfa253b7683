"""--http: where the coordinator serves, and what it refuses."""

import contextlib
import gzip
import json
import os
import re
import signal
import socket
import subprocess

import pytest

import unstick
from support import web, weights
from support.network import require_namespaces
from support.sidecar import EXECUTABLE, Sidecar, eventually, fails
from support.web import ANY_PORT, port_of, request


@pytest.fixture
def server(serve):
    return serve(*ANY_PORT)


def connect(server):
    return socket.create_connection(("127.0.0.1", port_of(server)), timeout=30)


def test_the_default_port_is_served_unless_it_is_off_or_listen_is_given(short_path):
    require_namespaces()
    script = """
        ip link set lo up
        for flags in "" "--http off" "--listen unix:$HERE/s" "--http 0.0.0.0:80 --insecure"; do
            coproc "$U" serve --device cpu --exit-with $$ $flags
            server=$COPROC_PID
            read -r <&"${COPROC[0]}"
            echo $(ss --listening --tcp --numeric --no-header | awk '{print $4}' | grep -v :7316)
            kill $server; wait $server
        done
    """
    output = subprocess.check_output(
        ["unshare", "--net", "--map-root-user", "bash", "-euc", script],
        env=os.environ | {"U": EXECUTABLE, "HERE": short_path},
        text=True,
        timeout=120,
    )
    assert output.split("\n") == ["127.0.0.1:7317", "", "", "0.0.0.0:80", ""]


@pytest.mark.parametrize("command", ["serve", "coordinator", "host"])
def test_bad_addresses(command):
    for address in ("7317", "unix:/tmp/page", "", "localhost:70000"):
        assert "--http must be HOST:PORT or off" in fails(command, "--http", address)
    assert "add --insecure" in fails(command, "--http", "0.0.0.0:0")


@pytest.mark.parametrize("command", ["serve", "host"])
def test_a_member_refuses_the_flag(command, short_path):
    message = fails(command, "--join", f"unix:{short_path}/none", *ANY_PORT)
    assert "--http is for the coordinator" in message


def test_a_port_is_never_shared(server, short_path):
    taken = f"127.0.0.1:{port_of(server)}"
    message = fails("coordinator", "--listen", f"unix:{short_path}/other", "--http", taken)
    assert f"cannot listen on {taken}: Address already in use" in message
    assert "--http off" in message


def test_a_host_takes_it_from_its_file_and_its_coordinator_comes_back_on_the_same_port(short_path):
    (short_path / "unstick.toml").write_text('http = "127.0.0.1:0"')
    flags = ("--devices", "cpu", "--config", short_path / "unstick.toml")
    with Sidecar(short_path, *flags, command="host") as host:
        assert len(json.loads(request(host, "/api/status").data)["members"]) == 1
        (coordinator,) = [pid for pid in host.children() if b"coordinator" in command_of(pid)]
        os.kill(coordinator, signal.SIGKILL)
        eventually(lambda: coordinator not in host.children())

        def answers():
            with contextlib.suppress(OSError):
                return request(host, "/metrics").status == 200

        eventually(answers)


def command_of(pid):
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read().split(b"\0")


def test_it_only_reads(server):
    for method in ("POST", "PUT", "DELETE", "PATCH", "OPTIONS"):
        response = request(server, "/metrics", method, body=b"x" * 300_000)
        assert (response.status, response.headers["Allow"]) == (405, "GET, HEAD")
    got, head = request(server, "/"), request(server, "/", "HEAD")
    assert head.status == 200
    assert int(head.headers["Content-Length"]) == len(got.data) > 0


def test_every_answer_forbids_outside_content_and_sniffing(server):
    for path in ("/", "/assets/main.js", "/metrics", "/api/status", "/<b>"):
        headers = request(server, path).headers
        assert headers["Content-Security-Policy"].startswith("default-src 'none';")
        assert "form-action 'none'" in headers["Content-Security-Policy"]
        assert "unsafe" not in headers["Content-Security-Policy"]
        assert headers["X-Content-Type-Options"] == "nosniff"


def test_on_loopback_the_host_must_be_named_as_loopback(server):
    def status(host):
        return request(server, "/api/status", headers={"Host": host}).status

    for host in ("localhost", "LOCALHOST:9000", "127.0.0.2:1", "[::1]", "[::1]:7317"):
        assert status(host) == 200
    for host in ("site.test", "localhost.site.test:7317", "127.0.0.1.site.test", "[::2]:7317"):
        assert status(host) == 403


def test_the_chart_library_comes_whole_and_with_its_licence(server):
    plain = request(server, "/assets/chart.min.js", headers={"Range": "bytes=0-9,0-9"})
    assert plain.status == 200
    assert b"Chart.js Contributors" in plain.data[:200]
    packed = request(server, "/assets/chart.min.js", headers={"Accept-Encoding": "br, gzip"})
    assert gzip.decompress(packed.data) == plain.data
    assert b"Permission is hereby granted" in request(server, "/assets/chart-license.txt").data


def test_bad_requests_get_their_cause(server):
    weights.publish(server, web.masters(1))
    for path, code, cause in [
        ("/index.php", 404, "there is nothing at '/index.php'"),
        ("/assets/../metrics", 404, "the page has no file"),
        ("/api/history?run=other", 404, "'other'"),
        ("/api/history?run=%ff%0a", 400, r"\xff\x0a"),
        ("/api/history?newest=-1", 400, "newest must be a whole number"),
        ("/api/history?run=a&run=b", 400, "run is given more than once"),
        ("/api/status?run=a", 400, "takes no parameter 'run'"),
    ]:
        response = request(server, path)
        assert response.status == code, path
        assert cause in response.data.decode()
        assert response.headers["Content-Type"].startswith("text/plain")
    for head in (b"hello\r\n\r\n", b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 20_000, b"x" * 100_000):
        with connect(server) as raw:
            raw.sendall(head)
            assert re.match(rb"HTTP/1.1 4\d\d", raw.recv(100))


def test_history_is_thinned_and_its_points_stay_put(server):
    def numbers(query=""):
        versions = json.loads(request(server, f"/api/history?{query}").data)["versions"]
        return [int(one["version"]["number"]) for one in versions]

    with unstick.Publisher(server.address) as publisher:
        for step in range(1, 224):
            publisher.publish({"w": weights.masters(8, seed=step)}, step)
            if step in (1, 16, 17, 216):
                assert numbers() == list(range(1, step + 1))
            if step > 220:
                assert numbers() == [*range(3, step - 15, 3), *range(step - 15, step + 1)]
    assert numbers("newest=3") == [221, 222, 223]
    assert numbers("newest=100") == list(range(124, 224))


def test_stalled_clients_hold_up_no_commit_no_reader_and_not_the_end(server):
    with contextlib.ExitStack() as stack:
        stalled = [stack.enter_context(connect(server)) for _ in range(70)]
        for one in stalled[-20:]:
            one.sendall(b"GET /metrics HTTP/1.1\r\nHo")
        for one in stalled[-30:-20]:  # These never read.
            one.sendall(b"GET /assets/chart.min.js HTTP/1.1\r\n\r\n")
        assert weights.publish(server, web.masters(1)) == 1
        assert web.Metrics(server)("version") == 1
        assert stalled[0].recv(1) == b""
        # The newest was still waited for, and not merely timed out.
        stalled[-1].sendall(b"st: localhost\r\n\r\n")
        assert stalled[-1].recv(100).startswith(b"HTTP/1.1 200")
        assert server.stop() == 0
