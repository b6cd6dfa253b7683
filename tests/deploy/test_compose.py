"""The Compose files, as Compose reads them, and their services' commands on the real executable."""

import json
import os
import re
import shlex

import pytest

from support.containers import DEPLOY, WORKLOAD, leaked, make_secrets, on_the_double, tool
from support.sidecar import ROOT


def image(target):
    """What the Dockerfile sets for a container of that stage."""
    stages = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            base, _, name = rest.split()
            stage = stages[name] = dict(stages.get(base, {"ENV": {}}))
        elif word == "ENV":
            stage[word] = stage[word] | dict(one.split("=", 1) for one in shlex.split(rest))
        elif word in ("ENTRYPOINT", "USER"):
            stage[word] = rest
    return stages[target]


def test_no_image_runs_as_root_or_sees_every_gpu():
    for target in ("cpu", "cuda"):
        assert image(target)["USER"] == "10001:10001"
        assert "NVIDIA_VISIBLE_DEVICES" not in image(target)["ENV"]


def test_the_build_context_has_every_folder_that_is_compiled():
    always = (ROOT / "CMakeLists.txt").read_text().split("if(UNSTICK_TESTS)")[0]
    folders = set(re.findall(r"add_subdirectory\((\w+)", always))
    admitted = set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert set() < folders < admitted
    assert all((ROOT / name).exists() for name in admitted)


@pytest.mark.parametrize("variant", ["cpu", "cuda"])
def test_the_services_start_and_carry_a_version(site, request, variant):
    secrets = make_secrets(site.folder / "secrets", "coordinator")
    files = [f"--file={DEPLOY}/compose.yaml"]
    driver = {}
    if variant == "cuda":
        files.append(f"--file={DEPLOY}/compose.cuda.yaml")
        driver = on_the_double(request)
    words = ["docker-compose", *files, "--profile=client", "config", "--format=json"]
    config = json.loads(tool(*words, env=os.environ | {"SECRETS": str(secrets)}))
    volumes = {name: site.new_folder() for name in config["volumes"]}

    def start(name, command=None):
        service = config["services"][name]
        built = image(service["image"].removeprefix("unstick:"))
        mounts = {one["target"]: (volumes[one["source"]], False) for one in service["volumes"]}
        for one in service.get("tmpfs", []):
            mounts[one.split(":")[0]] = (site.new_folder(), False)
        for one in service.get("secrets", []):
            mounts[one["target"]] = (ROOT / config["secrets"][one["source"]]["file"], True)
        env = {name: value for name, value in built["ENV"].items() if name != "PATH"}
        entrypoint = service["entrypoint"] or json.loads(built["ENTRYPOINT"])
        container = site.start(
            site.add_host(name),
            command or [word.replace("$$", "$") for word in entrypoint + service["command"]],
            mounts=mounts,
            env=env | service["environment"] | (driver if name != "coordinator" else {}),
            uid=int(service.get("user", built["USER"]).split(":")[0]),
            read_only=service.get("read_only", False),
        )
        if check := service.get("healthcheck"):
            container.await_success(*check["test"][1:])
        return container

    coordinator, sidecars = start("coordinator"), start("sidecars")
    client = start("client", [*WORKLOAD, "publish", "load"])
    assert client.wait() == 0, client.log()

    # As from the machine itself, through the published port.
    assert {port["host_ip"] for port in config["services"]["coordinator"]["ports"]} == {"127.0.0.1"}
    status = ["unstick", "status", "--json", "--address=localhost:7316"]
    status.append(f"--tls-ca={secrets}/ca.crt")
    assert "token" in coordinator.try_run(*status).stderr
    shown = json.loads(coordinator.run(*status, f"--token-file={secrets}/stats.token"))
    assert shown["runs"][0]["current"]["step"] == 7
    assert all(one["sidecar"]["name"].startswith(f"sidecars/{variant}") for one in shown["members"])

    lines = coordinator.command_lines() + sidecars.command_lines()
    assert (sidecars.stop(), coordinator.stop()) == (0, 0)
    assert not leaked(secrets, *site.logs(), *lines, json.dumps(config))
