"""make-secrets, and ShellCheck on every script."""

import stat

import pytest

from support.containers import DEPLOY, make_secrets, tool, try_tool
from support.sidecar import ROOT


def test_shellcheck():
    files = [path for path in DEPLOY.rglob("*") if path.is_file()]
    scripts = [path for path in files if path.read_bytes().startswith(b"#!")]
    assert len(scripts) >= 4
    tool("shellcheck", ROOT / "tools/test-deploy", *scripts)


def test_the_certificate_has_its_names_and_the_tokens_differ(tmp_path):
    folder = make_secrets(tmp_path / "a b", "head.example", "192.0.2.1", "2001:db8::1")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert [path.name for path in folder.glob("*.key")] == ["tls.key"]

    def verifies(*name):
        strict = ["-x509_strict", "-purpose", "sslserver", "-CAfile", folder / "ca.crt"]
        return try_tool("openssl", "verify", *strict, *name, folder / "tls.crt").returncode == 0

    assert verifies("-verify_hostname", "head.example")
    assert verifies("-verify_ip", "192.0.2.1")
    assert verifies("-verify_ip", "2001:db8::1")
    assert not verifies("-verify_hostname", "other.example")

    scopes = dict(line.split() for line in (folder / "tokens").read_text().splitlines())
    held = {path.stem: scopes[path.read_text().strip()] for path in folder.glob("*.token")}
    assert held == {"stats": "stats", "read": "read", "member": "read,publish", "admin": "admin"}


@pytest.mark.parametrize(
    ("folder", "names", "cause"),
    [
        ("new", [], "usage"),
        ("new", ["a,DNS:b"], "neither a host name nor an IP address"),
        ("new", ["999.0.0.1"], "openssl said"),
        (".", ["a"], "exists already"),
    ],
)
def test_bad_input_leaves_nothing(tmp_path, folder, names, cause):
    result = try_tool(DEPLOY / "make-secrets", tmp_path / folder, *names)
    assert result.returncode == 2
    assert cause in result.stderr
    assert list(tmp_path.iterdir()) == []
