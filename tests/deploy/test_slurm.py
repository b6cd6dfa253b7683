"""The Slurm launcher on two hosts, with stand-ins for srun and scontrol."""

import shlex
import signal
import subprocess

import pytest

from support.containers import DEPLOY, WORKLOAD, leaked
from support.sidecar import eventually

SCONTROL = """#!/bin/sh
if [ "$2" = hostnames ]; then echo "$3" | tr , '\\n'; else echo "  NodeAddr=$3-net Port=1"; fi
"""
SRUN = """#!/bin/bash
nodes=${SLURM_JOB_NODELIST//,/ }
for (( ; $#; )); do
  case $1 in
    --nodelist=*) nodes=${1#*=} ;;
    --exclude=*) nodes=${nodes/${1#*=}/} ;;
    --*) ;;
    *) break ;;
  esac
  shift
done
for node in $nodes; do "on-$node" "$@" <&0 & tasks+=($!); done
for task in "${tasks[@]}"; do wait "$task" || status=$?; done
exit "${status-0}"
"""


class Job:
    def __init__(self, site):
        self._site = site
        self.folder = site.new_folder()
        self.nodes = {name: site.start(site.add_host(name, f"{name}-net")) for name in ("a", "b")}
        programs = {"scontrol": SCONTROL, "srun": SRUN}
        for name, node in self.nodes.items():
            programs[f"on-{name}"] = f'#!/bin/sh\nexec {shlex.join(node.enter)} "$@"\n'
        for name, text in programs.items():
            (site.folder / "bin" / name).write_text(text)
            (site.folder / "bin" / name).chmod(0o700)
        self._log = site.folder / "log"

    def start(self, *command, **env):
        job = {"SLURM_JOB_ID": "5", "SLURM_JOB_NODELIST": "a,b", "UNSTICK_RUNTIME_DIR": "/run"}
        with self._log.open("w") as log:
            process = subprocess.Popen(
                [DEPLOY / "slurm/with-unstick", *command],
                cwd=self.folder,
                env=self._site.env | job | {"UNSTICK_DEVICES": "cpu"} | env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self._site.callback(process.kill)
        self._site.callback(process.stdin.close)
        return process

    def log(self):
        return self._log.read_text()

    def left_on_nodes(self):
        nodes = self.nodes.values()
        return [left for node in nodes for left in node.services() + node.files("run/unstick*")]


@pytest.fixture
def job(site):
    return Job(site)


def test_a_version_crosses_nodes_and_nothing_is_left(job):
    workload = shlex.join(WORKLOAD)
    script = f"""srun --nodelist=a {workload} publish && srun --nodelist=b {workload} load
        echo waiting; read -r line; exit 3"""
    state = job.folder.parent / "state"
    process = job.start("sh", "-c", script, UNSTICK_STATE_DIR=state, UNSTICK_ALARM_K3="0.01")
    eventually(lambda: "waiting" in job.log() or process.poll() is not None)
    assert "loaded the contract's bits" in job.log()

    advice = job.log().split("from outside the job: ")[1].splitlines()[0].split()
    assert "b/cpu" in job.nodes["b"].run(*advice)
    assert "token" in job.nodes["b"].try_run(*advice[:-2]).stderr
    (secrets,) = job.folder.glob("*/secrets")
    lines = [line for node in job.nodes.values() for line in node.command_lines()]
    assert not leaked(secrets, job.log(), *lines)
    assert job.left_on_nodes()

    process.stdin.close()
    assert process.wait(60) == 3
    assert not job.left_on_nodes()
    assert not list(job.folder.iterdir())
    assert list(state.iterdir())


def test_the_sidecars_end_when_it_is_killed(job):
    process = job.start("sh", "-c", "echo waiting; read -r line")
    eventually(lambda: "waiting" in job.log() or process.poll() is not None)
    assert job.left_on_nodes()
    process.send_signal(signal.SIGKILL)
    eventually(lambda: not job.left_on_nodes())


def test_a_node_that_fails_stops_the_job_before_its_command(job):
    job.nodes["b"].run("mount", "-o", "remount,bind,ro", "/run")
    assert job.start("echo", "it ran").wait(60) == 1
    assert "Read-only file system" in job.log()
    assert "the sidecars did not start" in job.log()
    assert "it ran" not in job.log()
    assert not job.left_on_nodes()
    assert not list(job.folder.iterdir())


def test_outside_a_job(job):
    assert job.start("true", SLURM_JOB_ID="").wait(60) == 1
    assert "inside a job" in job.log()
