"""The command line, Python and members, with TLS and tokens."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import unstick
from support import contract
from support.access import Secrets
from support.network import Network
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import EXECUTABLE, eventually, fails, succeeds
from support.weights import BF16, fetch, masters, publish, same
from unstick import Credentials

W = {"w": masters(100_000)}


def holder(secrets, scope):
    return Credentials(token=secrets.tokens[scope], tls_ca=secrets.ca)


def environment(secrets, scope):
    return os.environ | secrets.of_client(scope)


def test_python_publishes_and_loads_with_the_right_scopes(serve, secrets, transport):
    address = serve(*secrets.flags).tcp
    publisher, reader = holder(secrets, "publish"), holder(secrets, "read")
    with unstick.Publisher(address, transport=transport, credentials=publisher) as trainer:
        trainer.publish(W, 1)
    loaded = {"w": np.zeros(100_000, BF16)}
    with unstick.Subscriber(address, transport=transport, credentials=reader) as engine:
        engine.load_into(loaded)
    assert same(loaded["w"].view(np.uint16), contract.stochastic(W["w"], "w", tick=1))
    with unstick.Client(address, credentials=holder(secrets, "stats")) as client:
        assert next(client.watch()) == 1

    with pytest.raises(unstick.DeniedError, match="the scope publish"):
        unstick.Publisher(address, credentials=reader)
    with pytest.raises(unstick.DeniedError, match="the scope read"):
        unstick.Subscriber(address, credentials=publisher)
    with pytest.raises(unstick.DeniedError, match="a token is needed"):
        unstick.Client(address, credentials=Credentials(tls_ca=secrets.ca))


def test_commands_take_flags_or_the_environment(serve, secrets, tmp_path):
    at = ["--address", serve(*secrets.flags).tcp]
    save_file(W, tmp_path / "in.safetensors")
    push = ["push", tmp_path / "in.safetensors", "--step", 1, "--transport", "stream", *at]
    assert "the scope publish" in fails(*push, env=environment(secrets, "read"))
    (tmp_path / "token").write_text(f"\ufeff{secrets.tokens['publish']}\r\n")
    succeeds(*push, "--token-file", tmp_path / "token", env=environment(secrets, "read"))
    pull = ["pull", tmp_path / "out.safetensors", *at]
    assert "the scope read" in fails(*pull, env=environment(secrets, "publish"))
    assert not (tmp_path / "out.safetensors").exists()
    succeeds(*pull, env=environment(secrets, "read"))
    for words in (["ping"], ["status"], ["stats"], ["doctor"], ["watch", "--count", 1]):
        succeeds(*words, *at, env=environment(secrets, "stats"))
        assert "a token is needed" in fails(*words, *at, "--tls-ca", secrets.ca)


@pytest.mark.parametrize("mistake", ["no TLS here", "no TLS there", "authority", "name"])
def test_a_mistake_in_tls_is_named(serve, secrets, tmp_path, monkeypatch, mistake):
    other = Secrets(tmp_path, names="DNS:elsewhere.invalid")
    flags, ca, cause = {
        "no TLS here": (secrets.flags, "", "if it uses TLS"),
        "no TLS there": ((), secrets.ca, "TLS handshake failed"),
        "authority": (secrets.flags, other.ca, "TLS handshake failed"),
        "name": (other.flags, other.ca, "names 127.0.0.1"),
    }[mistake]
    address = serve(*flags).tcp
    monkeypatch.setenv("UNSTICK_TLS_CA", str(ca))
    member = [EXECUTABLE, "serve", "--device", "cpu", "--join", address, "--join-timeout", "3"]
    with (
        subprocess.Popen(member, stderr=subprocess.PIPE, text=True) as joining,
        subprocess.Popen(
            [EXECUTABLE, "status", "--address", address], stderr=subprocess.PIPE, text=True
        ) as cli,
    ):
        with pytest.raises(unstick.UnavailableError, match=cause):
            unstick.Client(address)
        (message,) = cli.stderr.readlines()
        assert cause in message
        assert cause in joining.stderr.read()


def test_a_token_does_not_leave_the_host_unencrypted(secrets):
    """On a network of its own, where that address leads nowhere."""
    python = "import unstick; unstick.Client(connect_timeout=0)"
    variables = os.environ | {"UNSTICK_ADDRESS": "192.0.2.9:1", "UNSTICK_TOKEN": "x" * 16}
    with Network() as network:
        inside = network.add_host()[1]
        for words in ([EXECUTABLE, "ping"], [sys.executable, "-c", python]):
            for consent, said in (("0", "unencrypted"), ("yes", "no sidecar answered")):
                env = variables | {"UNSTICK_INSECURE": consent}
                result = subprocess.run([*inside, *words], env=env, capture_output=True, text=True)
                assert said in result.stderr


@pytest.mark.parametrize("token", ["short", "with a space in the middle", "é" * 16, "a\nb" * 9])
def test_a_malformed_token_is_refused_and_not_shown(sidecar, monkeypatch, token):
    monkeypatch.setenv("UNSTICK_TOKEN", token)
    with pytest.raises(unstick.RefusedError, match="a token must be") as raised:
        unstick.Client(sidecar.tcp)
    message = fails("status", "--address", sidecar.tcp)
    assert "a token must be" in message
    assert token not in message + str(raised.value) + repr(Credentials(token=token))
    sidecar.cli("status")  # A Unix socket uses none.


def test_only_an_administrator_has_a_url_called_or_a_folder_written(serve, secrets, tmp_path):
    head = serve(*secrets.flags)
    member = serve("--join", head.tcp, env=secrets.of_client("read,publish"))
    publish(member, {name: masters(*shape) for name, shape in SHAPES.items()})
    engine = ScriptedEngine()
    engine.routes = {"/r": lambda _: None}
    try:
        add = ["engines", "add", engine.url, "--folder", tmp_path / "out", "--reload-path", "/r"]
        at_head = [*add, "--address", head.tcp]
        assert "the scope admin" in fails(*at_head, env=environment(secrets, "read,publish"))
        assert "refuses this sidecar" in member.fails(*add)
        assert not (tmp_path / "out").exists()
        assert head.json("engines", "list") == []
        succeeds(*at_head, env=environment(secrets, "admin"))
        eventually((tmp_path / "out/version-1").exists)
    finally:
        engine.stop()


def test_hosts_join_over_tls_and_no_token_reaches_a_log(serve, secrets, capfd, short_path):
    verbose = {"SPDLOG_LEVEL": "trace"}
    with Network() as network:
        (ip, first), (_, second) = network.add_host(), network.add_host()
        flags = ("--devices", "cpu", "--listen", f"{ip}:7316", "--http", f"{ip}:0")
        tokens = ";".join(f"{token} {scope}" for scope, token in secrets.tokens.items())
        env = verbose | {"UNSTICK_TOKENS": tokens}
        head = serve(*flags, *secrets.tls_flags, command="host", prefix=first, env=env)
        assert head.url.startswith(f"https://{ip}:")
        join = ["--join", f"{ip}:7316"]
        for scope, cause in (("read", "the scopes read and publish"), (None, "not known")):
            env = environment(secrets, scope or "read") | verbose
            env |= {} if scope else {"UNSTICK_TOKEN": secrets.tokens["admin"] + "x"}
            words = [*second, EXECUTABLE, "serve", "--device", "cpu", *join]
            result = subprocess.run(words, env=env, capture_output=True, text=True, timeout=120)
            assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
            print(result.stderr)
        member = serve(*join, prefix=second, env=secrets.of_client("read,publish") | verbose)
        publish(member, W)
        (local,) = [one for one in head.json("status")["members"] if one["addresses"][1:] == []]
        head.address = local["addresses"][0]
        assert same(fetch(head)["w"], contract.stochastic(W["w"], "w", tick=1))
        shown = head.cli("status", "--json")
        assert member.stop() == head.stop() == 0
    logs = "".join(capfd.readouterr())
    assert "refused a caller" in logs
    stored = b"".join(path.read_bytes() for path in short_path.rglob("*") if path.is_file())
    for token in secrets.tokens.values():
        assert token not in logs + shown
        assert token.encode() not in stored


def test_a_host_with_no_unix_address_makes_one_for_its_sidecars(secrets):
    words = ["host", "--devices", "cpu", "--listen", "127.0.0.1:0", *secrets.flags]
    with subprocess.Popen([EXECUTABLE, *words], stdout=subprocess.PIPE, text=True) as host:
        try:
            address = host.stdout.readline().split()[-1]
            with unstick.Publisher(address, credentials=holder(secrets, "publish")) as trainer:
                assert trainer.publish(W, 1) == 1
        finally:
            host.terminate()
