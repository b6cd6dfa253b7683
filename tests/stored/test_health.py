"""A server says so when it cannot serve, and recovers where it can."""

import contextlib
import fcntl
import os
import resource
import shutil
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import unstick
from support import web
from support.sidecar import EXECUTABLE, Sidecar, eventually, fails, run, succeeds
from support.stored import loads, model
from support.weights import masters, publish


def healthz(sidecar):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(sidecar.url + "healthz", timeout=60) as response:
            return response.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


def is_well(sidecar):
    return run("ping", "--address", sidecar.tcp).returncode == 0 and healthz(sidecar) == 200


def connect(address):
    if not address.startswith("unix:"):
        return socket.create_connection(address.split(":"))
    peer = socket.socket(socket.AF_UNIX)
    peer.connect(address.removeprefix("unix:"))
    return peer


@pytest.mark.parametrize("way", ["address", "tcp"])
def test_a_burst_of_connections_is_refused_and_commits_go_on(serve, log, way):
    sidecar = serve(*web.ANY_PORT, prefix=["prlimit", "--nofile=128"])
    with unstick.Publisher(sidecar.address) as trainer:
        with contextlib.ExitStack() as stack:
            for _ in range(200):
                last = stack.enter_context(connect(getattr(sidecar, way)))
            last.settimeout(60)
            assert last.recv(1) == b""
            assert healthz(sidecar) == 503
            address = getattr(sidecar, way)
            assert "too many connections" in fails("ping", "--address", address)
            with pytest.raises(unstick.UnavailableError, match="too many connections"):
                unstick.Client(address, connect_timeout=1).versions()
            eventually(lambda: "near its limit of 128 open files" in log())
            assert [trainer.publish(model(step), step) for step in (1, 2)] == [1, 2]
        eventually(lambda: is_well(sidecar))
    assert loads(sidecar.address, 2)


def test_it_hears_again_after_it_had_no_descriptor_at_all(serve, log):
    sidecar = serve()
    limits = resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, (8, limits[1]))
    with connect(sidecar.address), connect(sidecar.tcp):
        eventually(lambda: "new connections are refused" in log())
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE, limits)
    assert publish(sidecar, model(1), 1) == 1
    assert loads(sidecar.tcp, 1)


def test_the_limit_on_clients_follows_that_on_open_files(serve):
    sidecar = serve(*web.ANY_PORT, prefix=["prlimit", "--nofile=100"])
    with contextlib.ExitStack() as stack:
        for _ in range(12):
            stack.enter_context(unstick.Subscriber(sidecar.address))
        with pytest.raises(unstick.ExhaustedError, match=r"12 clients already.* 100 open files"):
            unstick.Subscriber(sidecar.address)
        assert "cannot serve: the server has 12 clients" in sidecar.fails("ping")
        assert healthz(sidecar) == 503
        sidecar.cli("ping", "--alive")
        assert len(sidecar.run_status()["subscribers"]) == 12
    eventually(lambda: is_well(sidecar))


def test_a_full_disk_shows_with_no_commit_and_so_does_its_end(small_disk):
    directory = small_disk.path.parent / "sockets"
    directory.mkdir()
    (directory / "ledger.sqlite").symlink_to(small_disk.path / "ledger.sqlite")
    with Sidecar(directory, *web.ANY_PORT, prefix=small_disk.prefix) as sidecar:
        assert is_well(sidecar)
        small_disk.fill()
        eventually(lambda: healthz(sidecar) == 503)
        assert "commits cannot be stored: the ledger" in sidecar.fails("ping")
        with grpc.insecure_channel(sidecar.tcp, [("grpc.enable_http_proxy", 0)]) as channel:
            check, request = (
                health_pb2_grpc.HealthStub(channel).Check,
                health_pb2.HealthCheckRequest(),
            )
            eventually(lambda: check(request).status == health_pb2.HealthCheckResponse.NOT_SERVING)
        small_disk.clear()
        eventually(lambda: is_well(sidecar))


@pytest.mark.parametrize("name", ["", "ledger.sqlite", "ledger.sqlite-wal"])
def test_no_commit_is_acknowledged_once_the_ledger_has_been_removed(serve, name):
    sidecar = serve(*web.ANY_PORT)
    with unstick.Publisher(sidecar.tcp) as trainer:
        trainer.publish(model(1), 1)
        if name:
            (sidecar.directory / name).unlink()
        else:
            sidecar.cli("stats")  # Its writes are over then.
            shutil.rmtree(sidecar.directory)
        with pytest.raises(unstick.UnstickError, match=r"step 2 was refused: .* has been removed"):
            trainer.publish(model(2), 2)
    assert healthz(sidecar) == 503
    assert "has been removed" in fails("ping", "--address", sidecar.tcp)
    eventually(lambda: "ALARM cannot_serve" in run("doctor", "--address", sidecar.tcp).stdout)
    assert web.Metrics(sidecar)("alarms", kind="cannot_serve") == 1
    assert "(cannot_serve" in run("status", "--address", sidecar.tcp).stdout
    assert loads(sidecar.tcp, 1)


def test_a_coordinator_that_has_lost_its_directory_harms_no_successor(serve):
    old = serve()
    shutil.rmtree(old.directory)
    with Sidecar(old.directory) as new:
        publish(new, model(1), 1)
        with pytest.raises(unstick.UnstickError, match="removed or replaced"):
            unstick.Publisher(old.tcp)
        assert old.stop() == 0
        assert publish(new, model(2), 2) == 2
        new.restart()
        assert len(new.json("versions")) == 2


def test_a_removed_lock_lets_no_second_coordinator_in(sidecar, short_path):
    (sidecar.directory / "ledger.lock").unlink()
    words = ["--listen", f"unix:{short_path}/other", "--state-dir", sidecar.directory]
    assert "another coordinator" in fails("coordinator", *words)
    assert publish(sidecar, model(1), 1) == 1


def test_a_member_that_cannot_serve_is_an_alarm_until_it_can(serve):
    head = serve()
    member = serve("--join", head.tcp, "--name", "b", "--max-clients", "1")
    publish(head, model(1), 1)
    with unstick.Client(head.address) as client:
        assert client.alarms() == []
        with unstick.Subscriber(member.address):
            (alarm,) = eventually(client.alarms)
        assert (alarm.name, alarm.subject) == ("cannot_serve", "b")
        assert "--max-clients" in alarm.seen
        eventually(lambda: not client.alarms())


def test_a_removed_socket_shows(serve):
    sidecar = serve(*web.ANY_PORT)
    (sidecar.directory / "s").unlink()
    assert healthz(sidecar) == 503
    assert "its socket" in fails("ping", "--address", sidecar.tcp)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_emptied_ledger_is_refused_and_nothing_is_erased(sidecar, how):
    publish(sidecar, model(1), 1)
    sidecar.stop(how)
    (sidecar.directory / "ledger.sqlite").write_bytes(b"")

    def contents():
        return {path: path.read_bytes() for path in sidecar.directory.glob("*.sqlite*")}

    before = contents()
    words = ["--listen", sidecar.address, "--state-dir", sidecar.directory]
    assert "ledger.sqlite is empty, but" in fails("coordinator", *words)
    assert contents() == before


def test_a_first_start_that_was_cut_short_is_no_obstacle(short_path):
    (short_path / "ledger.sqlite").touch()
    with Sidecar(short_path) as sidecar:
        assert publish(sidecar, model(1), 1) == 1


@pytest.mark.parametrize("read_at_last", [False, True])
def test_commits_go_on_while_nobody_reads_the_log(short_path, read_at_last):
    address, name = f"unix:{short_path}/s", "r" * 1000  # Its lines fill the pipe soon.
    words = ["serve", "--device", "cpu", "--listen", address, "--exit-with", str(os.getpid())]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([EXECUTABLE, *words], text=True, **pipes) as server:
        try:
            server.stdout.readline()
            fcntl.fcntl(server.stderr, fcntl.F_SETPIPE_SZ, 4096)
            with unstick.Publisher(address, run=name) as trainer:
                for step in range(1, 101):
                    assert trainer.publish({"w": masters(8)}, step) == step
            succeeds("ping", "--address", address)
            server.terminate()
            if read_at_last:
                assert server.stderr.read().count(" is version ") == 100
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_a_hosts_sidecar_comes_back_at_its_address(serve):
    host = serve("--devices", "cpu,cpu", command="host")

    def members():
        return {
            one["sidecar"]["id"]: one for one in host.json("status")["members"] if not one["lost"]
        }

    before = members()
    # Process ids wrap around, so the highest may be the coordinator's.
    victim, _ = (p for p in host.children() if "--join" in Path(f"/proc/{p}/cmdline").read_text())
    os.kill(victim, signal.SIGKILL)
    eventually(lambda: len(members().keys() - before.keys()) == 1)
    addresses = sorted(one["addresses"] for one in members().values())
    assert addresses == sorted(one["addresses"] for one in before.values())
    assert addresses[0] != addresses[1]
