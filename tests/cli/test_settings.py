"""Flags, the environment and the config file set the same things."""

import json
import os
import re
import subprocess

import pytest

from support.sidecar import EXECUTABLE, fails, succeeds


def flags_of(command):
    found = set(re.findall(r"(?m)^  (--[a-z0-9-]+)", succeeds(command, "--help")))
    return sorted(found - {"--config"})


def variable_of(flag):
    return "UNSTICK_" + flag[2:].upper().replace("-", "_")


def budget(sidecar):
    return sidecar.json("status")["members"][0]["sidecar"]["memory_budget"] >> 20


@pytest.mark.parametrize(("command", "flags"), [("serve", []), ("host", ["--devices", "cpu"])])
def test_a_flag_beats_a_variable_which_beats_the_file(serve, tmp_path, command, flags):
    (tmp_path / "c.toml").write_text('memory-budget = "64MiB"')
    env = {"UNSTICK_CONFIG": str(tmp_path / "c.toml"), "UNSTICK_MEMORY_BUDGET": ""}
    assert budget(serve(*flags, command=command, env=env)) == 64
    env["UNSTICK_MEMORY_BUDGET"] = "65MiB"
    assert budget(serve(*flags, command=command, env=env)) == 65
    assert budget(serve(*flags, "--memory-budget", "66MiB", command=command, env=env)) == 66


@pytest.mark.parametrize("command", ["serve", "coordinator", "host"])
def test_every_flag_is_a_variable_and_a_key(command, tmp_path):
    """Two values are too many for a key, and a variable must be read to be refused."""
    free_text = {"--listen", "--http", "--state-dir", "--join", "--device", "--devices", "--name"}
    free_text |= {"--nccl", "--weights-dir", "--tls-cert", "--tls-key", "--tls-ca"}
    free_text |= {"--token-file", "--tokens-file"}
    stop = ["--listen", "nowhere"]
    for flag in flags_of(command):
        if flag not in ("--listen", "--insecure"):
            (tmp_path / "c.toml").write_text(f"{flag[2:]} = ['1', '2']")
            assert f"line 1: {flag}" in fails(command, *stop, "--config", tmp_path / "c.toml")
        if flag not in free_text:
            variable = variable_of(flag)
            assert f"{variable}: " in fails(command, *stop, env=os.environ | {variable: "wrong"})


def test_one_environment_serves_a_whole_cluster(short_path):
    first, second = f"unix:{short_path}/a", f"unix:{short_path}/b"
    env = os.environ | {
        "UNSTICK_LISTEN": f"{first},{second}",
        "UNSTICK_HTTP": "127.0.0.1:0",
        "UNSTICK_PEER_TIMEOUT": "20",
        "UNSTICK_ALARM_K3": "0.5",
        "UNSTICK_DEVICES": "cpu",
        "UNSTICK_EXIT_WITH": str(os.getpid()),
    }
    hosts = []
    try:
        for extra in ({}, {"UNSTICK_JOIN": second}):
            hosts.append(
                subprocess.Popen([EXECUTABLE, "host"], stdout=subprocess.PIPE, env=env | extra)
            )
            with hosts[-1].stdout as output:
                ready = output.read1().decode()
            assert ready.startswith("listening on ")
            assert ("status page at" in ready) == (not extra)
        assert len(json.loads(succeeds("status", "--json", "--address", first))["members"]) == 2
    finally:
        for host in reversed(hosts):
            host.terminate()
            host.wait(30)
