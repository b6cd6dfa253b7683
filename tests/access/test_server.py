"""What a server refuses to start with, who may use one with no tokens, and how many."""

import os
import re
import shutil
import socket
import ssl
import subprocess

import pytest
from safetensors.numpy import save_file

import unstick
from support.access import Secrets, make_certificate
from support.scripted_engine import ScriptedEngine
from support.sidecar import EXECUTABLE, eventually, fails, succeeds
from support.web import ANY_PORT, port_of
from support.weights import fetch, masters, publish

TOKEN = "s3cret-s3cret-s3cret"
W = {"w": masters(1000)}


@pytest.fixture
def refusal(short_path):
    return lambda *flags: fails("coordinator", "--listen", f"unix:{short_path}/s", *flags)


@pytest.mark.parametrize("flag", ["--listen", "--http"])
def test_beyond_loopback_it_needs_both_tls_and_tokens(refusal, secrets, flag):
    assert "--tls-key and --tokens-file, or add --insecure" in refusal(flag, "0.0.0.0:0")
    assert "give --tokens-file" in refusal(flag, "0.0.0.0:0", *secrets.tls_flags)
    assert "unencrypted" in refusal(flag, "0.0.0.0:0", *secrets.token_flags)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "there is no token"),
        (f"# {TOKEN} admin", "there is no token"),
        (TOKEN, "line 1: write a token and then its scopes"),
        (f"\nadmin {TOKEN}", "line 2: write a token and then its scopes"),
        (f"{TOKEN} read,write", "line 1: write a token and then its scopes"),
        ("s3cret admin", "line 1: a token must be 16 to"),
        (f"{TOKEN} read\n{TOKEN} admin", "line 2: this token is given twice"),
        ("\0".join(f"{TOKEN} admin"), "not text in UTF-8"),
    ],
)
def test_a_bad_file_of_tokens_is_refused_and_not_quoted(refusal, tmp_path, text, cause):
    (tmp_path / "tokens").write_text(text)
    message = refusal("--tokens-file", tmp_path / "tokens")
    assert cause in message
    assert "s3cret" not in message.replace(str(tmp_path), "")


def test_a_file_of_tokens_as_windows_saves_it(serve, tmp_path):
    (tmp_path / "tokens").write_text(f"\ufeff{TOKEN}\tread, publish  # The trainer\r\n\r\n")
    address = serve("--tokens-file", tmp_path / "tokens").tcp
    with unstick.Publisher(address, credentials=unstick.Credentials(token=TOKEN)) as trainer:
        assert trainer.publish(W, 1) == 1


def test_a_bad_certificate_or_key_is_named(refusal, secrets, tmp_path):
    cert, key = secrets.cert, secrets.key
    other = make_certificate(tmp_path / "other")[1]
    locked, expired = tmp_path / "locked.key", tmp_path / "expired.pem"
    for words in (
        ["pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked],
        ["x509", "-new", "-key", key, "-subj", "/CN=old", "-days", "-1", "-out", expired],
    ):
        subprocess.run(["openssl", *words], check=True)
    assert "go together" in refusal("--tls-cert", cert)
    assert "is empty" in refusal("--tokens-file", "")
    for pair, cause in [
        ((tmp_path / "none", key), "No such file"),
        ((key, key), "holds no usable certificate"),
        ((expired, key), "has expired"),
        ((cert, other), "is not the key of"),
        ((cert, locked), "with no passphrase"),
    ]:
        assert cause in refusal("--tls-cert", pair[0], "--tls-key", pair[1])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.0.7", "localhost"])
def test_without_tokens_another_user_gets_only_statistics(serve, short_path, host):
    sidecar = serve("--listen", f"{host}:0", env={"UNSTICK_INSECURE": "1"})  # A client's consent.
    address = sidecar.json("status")["members"][0]["addresses"][-1]
    assert address.startswith(f"{host}:")
    for folder in (short_path, sidecar.directory):
        folder.chmod(0o777)
    save_file(W, short_path / "in.safetensors")
    (short_path / "in.safetensors").chmod(0o644)
    with unstick.Publisher(address) as owner:
        owner.publish(W, 1)

    def as_other(*words, at=address):
        with EXECUTABLE.open("rb") as program:  # The checkout may be private.
            return subprocess.run(
                [f"/proc/self/fd/{program.fileno()}", *words, "--address", at],
                pass_fds=[program.fileno()],
                user=54321,
                cwd=short_path,
                capture_output=True,
                text=True,
                timeout=120,
            )

    assert "version 1" in as_other("status").stdout
    engine = ScriptedEngine()
    try:
        for words in (
            ["pull", "out.safetensors"],
            ["push", "in.safetensors", "--step", "2"],
            ["engines", "add", engine.url],
        ):
            assert "this server is another user's" in as_other(*words).stderr
    finally:
        engine.stop()
    if host == "127.0.0.1":
        assert "no sidecar answered" in as_other("status", at=sidecar.address).stderr


def test_a_renewed_certificate_is_taken_up_and_a_bad_one_is_not(serve, secrets, tmp_path, log):
    sidecar = serve(*secrets.tls_flags, *ANY_PORT)
    renewed = Secrets(tmp_path)  # Of another authority, so a client can tell them apart.

    def shows(authority):
        trust = ssl.create_default_context(cafile=authority)
        for port in (int(sidecar.tcp.split(":")[1]), port_of(sidecar)):
            with socket.create_connection(("127.0.0.1", port)) as plain:
                try:
                    trust.wrap_socket(plain, server_hostname="localhost").close()
                except ssl.SSLCertVerificationError:
                    return False
        return True

    with unstick.Publisher(sidecar.tcp, credentials=unstick.Credentials(tls_ca=secrets.ca)) as old:
        shutil.copy(renewed.cert, secrets.cert)
        eventually(lambda: "the earlier certificate stays in force" in log())
        assert shows(secrets.ca)
        shutil.copy(renewed.key, secrets.key)
        eventually(lambda: shows(renewed.ca))
        assert old.publish(W, 1) == 1
    succeeds("ping", "--address", sidecar.tcp, "--tls-ca", renewed.ca)


def test_a_renewed_certificate_waits_until_it_is_valid(serve, secrets, tmp_path, log):
    sidecar = serve(*secrets.tls_flags)
    (tmp_path / "index").touch()
    (tmp_path / "settings").write_text(
        "[ca]\ndefault_ca=d\n[d]\ndatabase=index\nserial=serial\npolicy=p\n[p]\nCN=supplied\n"
    )
    sign = ["ca", "-batch", "-config", "settings", "-md", "sha256", "-rand_serial", "-outdir", "."]
    sign += ["-cert", secrets.ca, "-keyfile", secrets.ca.with_suffix(".key"), "-in", "request"]
    for words in (
        ["req", "-new", "-key", secrets.key, "-subj", "/CN=localhost", "-out", "request"],
        [*sign, "-startdate", "20900101000000Z", "-enddate", "20910101000000Z", "-out", "early"],
    ):
        subprocess.run(["openssl", *words], cwd=tmp_path, check=True, capture_output=True)
    shutil.copy(tmp_path / "early", secrets.cert)
    eventually(lambda: re.search("stays in force: .* is not valid yet", log()))
    succeeds("ping", "--address", sidecar.tcp, "--tls-ca", secrets.ca)
    sidecar.restart()
    assert "its certificate is not valid yet" in sidecar.fails("ping")


def test_past_the_limit_on_clients_it_refuses_and_still_answers(serve, tmp_path):
    sidecar = serve("--max-clients", "2")
    with unstick.Publisher(sidecar.address) as trainer, unstick.Subscriber(sidecar.address):
        with pytest.raises(unstick.ExhaustedError, match="has 2 clients already"):
            unstick.Subscriber(sidecar.address, name="third")
        assert "--max-clients" in sidecar.fails("pull", tmp_path / "out.safetensors")
        assert trainer.publish(W, 1) == 1
        assert sidecar.json("watch", "--count", 1)["version"] == 1
        assert len(sidecar.run_status()["subscribers"]) == 1

    def has_room():
        try:
            return publish(sidecar, W, 2) and fetch(sidecar)
        except unstick.ExhaustedError:
            return False

    eventually(has_room)


def test_a_member_waits_for_room_at_a_full_coordinator(serve, log):
    head = serve("--max-clients", "1")
    words = ["serve", "--device", "cpu", "--join", head.address, "--exit-with", str(os.getpid())]
    with unstick.Subscriber(head.address):
        member = subprocess.Popen([EXECUTABLE, *words], stdout=subprocess.PIPE, text=True)
        eventually(lambda: "--max-clients; trying again" in log())
    with member:
        try:
            assert member.stdout.readline().startswith("listening on ")
        finally:
            member.terminate()
