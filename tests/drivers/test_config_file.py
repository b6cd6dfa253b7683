"""`--config`: flags as keys, and engines."""

import pytest

from support.sidecar import fails


@pytest.mark.parametrize(
    ("command", "flags"), [("serve", []), ("host", ["--devices", "cpu"])], ids=["serve", "host"]
)
def test_the_file_sets_flags_and_engines(serve, toy, publish, tmp_path, command, flags):
    up, late = toy(names=["x.a", "x.b"]), toy()
    late.stop()
    (tmp_path / "unstick.toml").write_bytes(
        f"""\ufeffmemory_budget = "64MiB"
        state-dir = "{tmp_path}/overridden"

        [[engines]]
        url = "{up.url}"
        name = "a"
        rename = ['^=x.']
        in-flight = "keep"
        verify_every = 2.5
        serve-share = 0.5

        [[engines]]
        url = "{late.url}"
        name = "b"
        """.replace("\n", "\r\n").encode()
    )
    server = serve("--config", tmp_path / "unstick.toml", *flags, command=command)
    late.start()
    served = publish(1, to=server)
    engines = server.json("engines", "wait")
    assert [(one["name"], one["in_flight"]) for one in engines] == [("a", "keep"), ("b", "drain")]
    assert [one["serve_share"] for one in engines] == [0.5, 0.75]
    assert up.holds(served)
    assert late.holds(served)
    assert server.json("status")["members"][0]["sidecar"]["memory_budget"] == 64 << 20
    assert not (tmp_path / "overridden").exists()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nleese = 3", "line 2: 'leese' is no setting of serve"),
        ("lease = 'long'", "line 1: Could not convert: --lease"),
        ("lease = [1, 2]", "line 1: --lease"),
        ("lease = ", "line 1"),
        ("[serve]\nlease = 3", "line 1: 'serve' must be text"),
        ("join = 'unix:none'\npeer-timeout = 3", "excludes"),
        ("[engines]\nurl = 'x'", "begin each engine with [[engines]]"),
        ("[[engines]]\nname = 'a'", "line 1: this engine has no url"),
        ("[[engines]]\nurl = 'no url'", "line 1: 'no url' is not a URL"),
        ("[[engines]]\nurl = 'x'\nrute = 'nccl'", "line 3: 'rute' is no setting of an engine"),
        ("[[engines]]\nurl = 'x'\nroute = 'ipc'", "line 3: --route"),
        ("[[engines]]\nurl = '{url}'\n" * 2, "two engines have the name"),
        ("join = 'unix:none'\n[[engines]]\nurl = '{url}'", "the coordinator's file"),
        ("lease = 3".encode("utf-16").decode("latin-1"), "is not UTF-8"),
    ],
)
def test_a_mistake_is_refused_with_its_line(short_path, toy, text, cause):
    (short_path / "c.toml").write_text(text.format(url=toy().url), encoding="latin-1")
    words = ["--device", "cpu", "--listen", f"unix:{short_path}/s"]
    assert cause in fails("serve", "--config", short_path / "c.toml", *words)
