"""Adding, listing and removing engines, and what is refused."""

import threading

import pytest

import unstick


def test_status_and_list_show_what_an_engine_serves(sidecar, toy, publish):
    assert "No engines" in sidecar.cli("engines", "list")
    assert "has no engines" in sidecar.fails("engines", "wait")
    engine = toy()
    said = sidecar.cli("engines", "add", f"{engine.url}/v1/")
    assert f"'127.0.0.1:{engine.port}' (vllm 0.35.0, 1 rank)" in said
    assert "yet to be published" in sidecar.fails("engines", "wait", "--timeout", "0.1")
    publish(1)
    for words in (["engines", "wait"], ["engines", "list"], ["status"]):
        row = next(line for line in sidecar.cli(*words).splitlines() if "plugin" in line)
        assert row.split()[-3:] == ["1", "read-back", "serving"]


def test_a_member_passes_the_calls_on(serve, sidecar, toy, publish):
    member = serve("--join", sidecar.address)
    member.cli("engines", "add", toy().url, "--name", "e")
    assert "'e' (waiting)" in member.fails("engines", "wait", "--timeout", "0.1")
    publish(1)
    assert member.json("engines", "wait")[0]["serving"] == 1
    assert "there are: 'e'" in member.fails("engines", "remove", "f")
    member.cli("engines", "remove", "e")
    assert sidecar.json("engines", "list") == []


def test_one_server_has_one_driver(sidecar, client, toy, publish):
    engine = toy()
    publish(1)
    client.add_engine(engine.url, name="e")
    client.wait_for_engines()
    assert client.add_engine(engine.url, name="e").loads == 1
    for words in (
        [engine.url, "--name", "f"],
        [engine.url, "--name", "e", "--run", "other"],
        [toy().url, "--name", "e"],
    ):
        assert "is already the engine 'e'" in sidecar.fails("engines", "add", *words)


def configured(**config):
    """A stock server with these settings."""
    return lambda routes: routes.update(
        {"/server_info": lambda _: {"vllm_config": config}, "/collective_rpc": lambda _: {}}
    )


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (lambda routes: routes.pop("/server_info"), "VLLM_SERVER_DEV_MODE=1"),
        (lambda routes: routes.pop("/is_paused"), "cannot pause"),
        (configured(parallel_config={"data_parallel_external_lb": True}), "own balancer"),
        (configured(model_config={"enable_sleep_mode": True}), "without --disable-log-stats"),
        (lambda routes: routes.pop("/v1/models"), "give --folder and --reload-path"),
        (
            lambda routes: routes.update({"/collective_rpc": lambda _: {"results": [["other"]]}}),
            "install the unstick package.*--weight-transfer-config.*--folder",
        ),
        (
            lambda routes: routes.update({"/version": lambda _: (500, {"detail": "a\x1b[0m"})}),
            r"GET /version with 500: a\\x1b",
        ),
        (
            lambda routes: routes.update({"/v1/models": lambda _: "[" * 100_000}),
            "neither vLLM nor SGLang",
        ),
    ],
)
def test_a_server_that_cannot_be_driven_is_explained(client, toy, change, advice):
    engine = toy()
    change(engine.routes)
    with pytest.raises(unstick.RefusedError, match=advice):
        client.add_engine(engine.url)
    assert client.engines() == []


def test_the_plugin_needs_no_server_info(client, toy, publish):
    engine = toy()
    engine.routes["/server_info"] = lambda _: (500, {})
    publish(1)
    client.add_engine(engine.url)
    assert client.wait_for_engines()[0].serving == 1
    engine.routes["/collective_rpc"] = lambda _: {}
    with pytest.raises(unstick.RefusedError, match="without pip"):
        client.add_engine(engine.url, route="nccl")


def test_a_server_that_is_down_or_stalls_is_named(client, toy):
    engine, end = toy(), threading.Event()
    engine.routes["/v1/models"] = lambda _: end.wait(60)  # The first, so none must beat the limit.
    with pytest.raises(unstick.RefusedError, match=r"waited 0\.2 s for .* GET /v1/models"):
        client.add_engine(engine.url, timeout=0.2)
    end.set()
    engine.stop()
    with pytest.raises(unstick.RefusedError, match=f"nothing answers at {engine.url}"):
        client.add_engine(engine.url)


def test_the_api_key_is_sent_and_never_shown(sidecar, toy, publish, tmp_path):
    engine = toy(api_key="s3cret")
    assert "give its API key" in sidecar.fails("engines", "add", engine.url)
    (tmp_path / "key").write_bytes(b"s3cret\r\n")
    sidecar.cli("engines", "add", engine.url, "--api-key-file", tmp_path / "key")
    publish(1)
    assert "s3cret" not in sidecar.cli("engines", "wait", "--json") + sidecar.cli("status")


def test_bad_settings_are_refused_before_any_call(sidecar, client, toy):
    engine = toy()
    engine.routes["/v1/models"] = lambda _: engine.calls.append("asked")
    for words, cause in [
        (["--rename", "(=x"], "'(' is not a regular expression"),
        (["--rename", r"a=\1"], "cannot replace"),
        (["--rename", "a"], "REGEX=REPLACEMENT"),
        (["--route", "folder"], "needs --folder"),
        (["--route", "nccl", "--folder", sidecar.directory], "only with the folder route"),
        (["--folder", sidecar.directory, "--skip", "a"], "takes no --rename or --skip"),
        (["--folder", sidecar.directory, "--reload-path", "/a b"], "must be a path"),
        (["--folder", sidecar.directory, "--reload-path", "/a", "--reload-body", "{"], "JSON"),
        (["--timeout", "0"], "--timeout must be above 0"),
        (["--in-flight", "wait"], "--in-flight"),
        (["--name", "\udcff"], "is not text"),
        (["--api-key-file", sidecar.directory / "none"], "cannot read a key"),
    ]:
        assert cause in sidecar.fails("engines", "add", engine.url, *words)
    assert "is not a URL" in sidecar.fails("engines", "add", engine.url.replace("http", "ftp"))
    assert "hunter2" not in sidecar.fails("engines", "add", f"me:hunter2@127.0.0.1:{engine.port}")
    with pytest.raises(unstick.RefusedError, match="control character"):
        client.add_engine(engine.url, api_key="a\r\nHost: b")
    assert engine.calls == []
