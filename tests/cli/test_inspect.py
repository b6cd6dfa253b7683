"""status, versions, watch and --help."""

import importlib.metadata
import json
import re
import subprocess

import numpy as np
import pytest

import unstick
from support.sidecar import EXECUTABLE, ROOT, run, succeeds
from support.weights import BF16, masters, publish

W = {"w": masters(1000)}
COMMANDS = ["serve", "coordinator", "host", "push", "pull", "round", "status", "versions", "watch"]
COMMANDS += ["ping", "stats", "doctor", "release", "reclaim"]
COMMANDS += ["engines add", "engines list", "engines remove", "engines wait"]
COMMANDS += ["pin", "unpin", "rollback", "runs list", "runs delete"]


def test_status_for_people(sidecar):
    assert "No runs yet" in sidecar.cli("status")
    publish(sidecar, W, 4, run="größe")
    with unstick.Subscriber(sidecar.address, run="größe", name="engine-0") as engine:
        engine.load_into({"w": np.zeros(1000, BF16)})
        publish(sidecar, W, 5, run="größe")
        text = sidecar.cli("status")
    assert re.search(r"run 'größe': version 2, committed \d+ s ago\n", text)
    assert " ago\n  step 5, stochastic, seed 0: 1 tensor, 2.0 KiB" in text
    assert re.search(r"engine-0 +0 of 1 +1 +4 +read-back +1 of 1 +shared +1 version behind", text)
    assert re.search(r"1 version behind \(1 step, \d+ s\)\n", text)


def test_versions(sidecar):
    assert sidecar.json("versions") == []
    versions = [publish(sidecar, W, step) for step in (7, 8, 9)]
    listed = sidecar.json("versions", "--last", 2)
    assert [(v["version"], v["step"], v["weights_held"]) for v in listed] == [
        (2, 8, False),
        (3, 9, True),
    ]
    heading, *rows = sidecar.cli("versions").splitlines()
    assert heading.split()[:2] == ["VERSION", "STEP"]
    assert rows[2].split()[4] == f"{versions[2].counts.changed / 10:.2f}%"
    assert rows[2].split()[-2:] == ["held", versions[2].digest[:16]]


def test_watch_prints_each_version_as_it_comes(sidecar):
    words = ["watch", "--json", "--after", "0", "--count", "3", "--address", sidecar.address]
    with subprocess.Popen([EXECUTABLE, *words], stdout=subprocess.PIPE) as watch:
        for step in (7, 8, 9):
            publish(sidecar, W, step)
            assert json.loads(watch.stdout.readline())["step"] == step
        assert watch.wait(30) == 0
    assert sidecar.json("watch", "--count", 1)["version"] == 3
    assert "waited 0.1 s" in sidecar.fails("watch", "--json", "--after", 3, "--timeout", 0.1)


def test_watch_fails_when_the_sidecar_goes(sidecar):
    publish(sidecar, W)
    words = [EXECUTABLE, "watch", "--json", "--address", sidecar.address]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as watch:
        watch.stdout.readline()
        assert sidecar.stop() == 0
        assert watch.wait(30) == 1
        assert b"lost the sidecar" in watch.stderr.read()


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_is_in_the_help_and_in_the_manual(command):
    words = command.split()
    assert words[-1] in succeeds(*words[:-1], "--help")
    assert f"`{command}`" in (ROOT / "docs/cli.md").read_text()


def test_every_flag_in_the_manual_is_in_the_help():
    flag = re.compile(r"--[a-z][a-z0-9-]*[a-z0-9]\b(?!-)")
    helps = "".join(succeeds(*command.split(), "--help") for command in COMMANDS)
    # The other pages also name flags of other programs.
    pages = ["access", "cli", "cluster", "gpu", "operations", "settings", "statistics"]
    named = set(flag.findall("".join((ROOT / f"docs/{page}.md").read_text() for page in pages)))
    assert named
    assert named - set(flag.findall(helps)) == set()


def test_no_command_prints_the_help_and_the_release_is_the_packages():
    result = run()
    assert (result.returncode, "push" in result.stderr) == (2, True)
    release = succeeds("--version").split()[1]
    assert release == importlib.metadata.version("unstick")
