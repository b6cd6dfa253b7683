"""Starting and stopping the sidecar, its defaults, and its ledger."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys

import pytest
from safetensors.numpy import save_file

import unstick
from support import contract
from support.network import require_namespaces
from support.sidecar import EXECUTABLE, Sidecar, fails
from support.weights import fetch, masters, publish, same

W = {"w": masters(1000)}


def in_namespace(script, **variables):
    """Runs a shell script on a network of its own, where no real sidecar can be."""
    require_namespaces()
    environment = os.environ | {"U": EXECUTABLE, "PYTHON": sys.executable} | variables
    command = ["unshare", "--net", "--map-root-user", "bash", "-euc"]
    script = f"trap 'kill $(jobs -p)' EXIT; ip link set lo up\n{script}"
    result = subprocess.run(
        [*command, script], env=environment, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result


def test_the_defaults_need_no_address_and_are_private(tmp_path, short_path):
    save_file(W, tmp_path / "in.safetensors")
    output = in_namespace(
        """
        "$U" serve &
        "$U" push "$IN" --step 1
        "$U" status --address 127.0.0.1:7316
        "$PYTHON" -c 'import unstick; print("python sees", unstick.Client().versions())'
        ss --listening --tcp --numeric --no-header | awk '{print "port", $4}'
        stat --format 'mode %a' "$UNSTICK_RUNTIME_DIR"{,/*} "$XDG_STATE_HOME/unstick"
        """,
        IN=tmp_path / "in.safetensors",
    ).stdout
    assert f"listening on unix:{short_path}/runtime/sidecar.sock\n" in output
    assert "python sees [1]" in output
    ports = [line for line in output.splitlines() if line.startswith("port")]
    assert sorted(port[-4:] for port in ports) == ["7316", "7317"]
    assert all("127.0.0.1" in port for port in ports)
    assert output.count("mode 700") == 4


def test_a_client_on_another_host_streams_the_same_bytes(tmp_path):
    save_file({"w": masters(1_500_000)}, tmp_path / "in.safetensors")
    result = in_namespace(
        """
        cd "$HERE"
        unshare --net sleep 100 & other=$!
        while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do :; done
        there() { nsenter --target $other --net "$@"; }
        ip link add near type veth peer name far netns $other
        ip address add 192.0.2.1/24 dev near; ip link set near up
        there ip address add 192.0.2.2/24 dev far; there ip link set far up
        "$U" serve --listen 192.0.2.1:7316 --insecure &
        export UNSTICK_ADDRESS=192.0.2.1:7316
        until "$U" status; do kill -0 $!; done
        there "$U" push in.safetensors --step 3
        there "$U" pull pulled.safetensors
        "$U" round in.safetensors rounded.safetensors --step 3
        cmp pulled.safetensors rounded.safetensors
        """,
        HERE=tmp_path,
    )
    assert result.stderr.count("so the weights are streamed over gRPC") == 2


def test_a_runtime_directory_that_others_can_write_is_refused(short_path):
    (short_path / "runtime").mkdir()
    (short_path / "runtime").chmod(0o777)
    assert "only you can write" in fails("status")
    with pytest.raises(unstick.RefusedError, match="only you can write"):
        unstick.Client()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_it_stops_cleanly_with_clients_waiting(spawn, sidecar, how):
    publish(sidecar, W)
    engine = spawn(unstick.Subscriber, sidecar.address, connect_timeout=2)
    engine.begin("load_into", {"w": masters(1000)}, newer_than=1)
    trainer = spawn(unstick.Publisher, sidecar.address, world_size=2, connect_timeout=2)
    trainer.begin("publish", W, 2)
    sidecar.wait_for_step(waiting_for=[1])
    assert sidecar.stop(how) == 0
    left = {path.name for path in sidecar.directory.iterdir()}
    assert left == {"ledger.lock", "ledger.sqlite", "statistics.sqlite"}
    for client in (engine, trainer):
        with pytest.raises(unstick.UnavailableError):
            client.result()


def test_a_second_sidecar_takes_nothing_from_the_first(sidecar, short_path):
    other = f"unix:{short_path}/other"
    assert "another process is listening" in fails("serve", "--listen", sidecar.address)
    assert f"cannot listen on {sidecar.tcp}" in fails("serve", "--listen", sidecar.tcp)
    assert "cannot listen on" in fails("serve", "--listen", other, "--listen", sidecar.tcp)
    assert "another sidecar" in fails("serve", "--listen", other, "--state-dir", sidecar.directory)
    assert publish(sidecar, W) == 1


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--listen", "0.0.0.0:0"], "--insecure"),
        (["--device", "cuda:x"], "--device must be auto, cpu or cuda:N"),
        (["--device", "tpu"], "auto, cpu or cuda:N"),
        (["--chunk-size", "100"], "multiple of 64"),
        (["--memory-budget", "lots"], "--memory-budget"),
        (["--lease", "0"], "--lease"),
    ],
)
def test_bad_flags(short_path, flags, cause):
    assert cause in fails("serve", "--listen", f"unix:{short_path}/s", *flags)


def test_a_file_in_the_sockets_place_is_left_alone(short_path):
    (short_path / "s").write_text("mine")
    assert "not a socket" in fails("serve", "--listen", f"unix:{short_path}/s")
    assert (short_path / "s").read_text() == "mine"


def test_a_socket_path_with_odd_characters(short_path):
    directory = short_path / "a b%41?#é"
    with Sidecar(directory) as sidecar:
        publish(sidecar, W)
        assert sidecar.run_status()["current"]["version"] == 1
        assert (directory / "s").is_socket()


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("PRAGMA user_version = 2", "upgrade Unstick"),
        ("PRAGMA application_id = 1", "not an Unstick"),
    ],
)
def test_a_ledger_it_cannot_read_is_refused_and_left_alone(sidecar, statement, cause):
    sidecar.stop()
    ledger = sidecar.directory / "ledger.sqlite"
    with contextlib.closing(sqlite3.connect(ledger)) as database:
        database.execute(statement)
    before = ledger.read_bytes()
    assert cause in fails("serve", "--listen", sidecar.address, "--state-dir", sidecar.directory)
    assert ledger.read_bytes() == before


def test_a_step_that_the_ledger_cannot_record_is_not_served(sidecar):
    with unstick.Publisher(sidecar.address) as trainer:
        trainer.publish(W, 1)
        with contextlib.closing(sqlite3.connect(sidecar.directory / "ledger.sqlite")) as database:
            database.execute("BEGIN IMMEDIATE")
            with pytest.raises(
                unstick.UnstickError, match=r"step 2 was refused: the ledger.*locked"
            ):
                trainer.publish(W, 2)
        assert same(fetch(sidecar)["w"], contract.stochastic(W["w"], "w", tick=1))
        assert trainer.publish(W, 2) == 2
