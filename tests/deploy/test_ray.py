"""The Ray launcher, on a real cluster of two hosts on a private network with no way out."""

import json
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from support import gpu
from support.containers import WORKLOAD, require
from support.sidecar import ROOT, eventually

RAY = ROOT / "build/deploy/ray"
# `ray start` for a later node, which RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 would refuse.
JOIN = """import socket
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: socket.gethostbyname(socket.gethostname())
main()"""


class Cluster:
    def __init__(self, site):
        require("openssl")
        if not RAY.exists():
            pytest.skip("Ray is not installed: tools/test-deploy does that")
        self._site = site
        home = site.new_folder()
        # Even with usage statistics off, Ray would ask the clouds' metadata services where it is
        # unless it has this file, and would report that they are off.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self._env = {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            # Otherwise its processes ask for the route to a public address, to learn their own.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_AUTH_MODE": "token",
            "RAY_TMPDIR": "/run",
            "PYTHONPATH": f"{site.env['PYTHONPATH']}:{RAY}",
        }
        self.nodes = []
        self.head = self.add_node("head", "--head", "--include-dashboard=false")
        with (site.folder / "driver.log").open("w") as log:
            script = Path(__file__).with_name("ray_driver.py")
            command = self.head.command(sys.executable, script, self.head.ip)
            self._driver = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        site.callback(self._driver.kill)

    def add_node(self, name, *flags, env=None):
        host = self._site.add_host(name)
        program = ["-c", JOIN] if self.nodes else ["-m", "ray.scripts.scripts"]
        words = [sys.executable, *program, "start", "--block", *flags]
        words += [f"--node-ip-address={host[0]}", "--num-cpus=0", "--object-store-memory=80000000"]
        words += [f"--address={self.head.ip}:6379"] if self.nodes else []
        node = self._site.start(host, words, env=self._env | (env or {}) | {"PYTHONUNBUFFERED": 1})
        node.await_log("Ray runtime started")
        self.nodes.append(node)
        return node

    def send(self, statement):
        print(statement, file=self._driver.stdin, flush=True)

    def ask(self, statement):
        """The driver's `answer` or error. What it printed before is `printed`."""
        self.send(statement)
        self.printed = []
        for line in self._driver.stdout:
            if line.startswith("answer: "):
                return json.loads(line.removeprefix("answer: "))
            self.printed.append(line.strip())
        pytest.fail((self._site.folder / "driver.log").read_text())

    def services(self):
        return [line for node in self.nodes for line in node.services()]

    def folders(self):
        return [folder for node in self.nodes for folder in node.files("run/unstick-ray-*")]


@pytest.mark.timeout(600)
def test_a_job_from_start_to_kill(site):
    """One story, since a cluster is slow to start. Each node has a /run of its own."""
    cluster = Cluster(site)
    head, ask = cluster.head, cluster.ask
    start = "s = Sidecars(directory='/run', {})".format
    assert "auto, cpu or cuda" in ask(start("device='gpu'"))
    assert "no node of this Ray cluster has a GPU" in ask(start("device='cuda'"))
    assert "list of words" in ask(start("sidecar_flags='--lease=5'"))
    refusal = ask(start("sidecar_flags=['--lease=0']"))
    assert f"UnavailableError: on node {head.ip}" in refusal
    assert "--lease must be above 0" in refusal
    assert not cluster.folders()

    # A node that comes later.
    assert ask(start("sidecar_flags=['--memory-budget=3GiB']")) is None
    on_gpus = gpu.LIBRARY.exists()
    gpu.installed_nccl(packages := site.new_folder())
    driver = {
        "UNSTICK_CUDA_DRIVER": gpu.LIBRARY,
        "PYTHONPATH": f"{packages}:{site.env['PYTHONPATH']}:{RAY}",
    }
    driver |= {"GPU_DOUBLE_NCCL_VERSION": "29909"}  # No real one has it.
    driver |= {"GPU_DOUBLE_FAULTS": site.new_folder(), "CUDA_VISIBLE_DEVICES": "0,1"}
    worker = cluster.add_node("worker", f"--num-gpus={2 * on_gpus}", env=driver)
    assert ask("s.refresh(); answer = len(s.nodes)") == 2
    address, coordinator, folder = ask("answer = s.address, s.coordinator, str(s.folder)")
    head.run("env", f"UNSTICK_ADDRESS={address}", *WORKLOAD, "publish")
    assert "loaded" in worker.run("env", f"UNSTICK_ADDRESS={address}", *WORKLOAD, "load")

    status = ["unstick", "status", "--json", f"--address={coordinator}"]
    status.append(f"--tls-ca={folder}/tls.crt")
    assert "token" in worker.try_run(*status).stderr
    members = json.loads(worker.run(*status, f"--token-file={folder}/member.token"))["members"]
    assert {one["sidecar"]["name"]: one["sidecar"]["memory_budget"] for one in members} == {
        "head/cpu": 3 << 30,
        "worker/cpu": 3 << 30,
    }
    tokens = head.run("cut", "-d", " ", "-f1", f"{folder}/tokens").split()
    assert len(tokens) == 3
    for node in cluster.nodes:
        assert node.run("stat", "-c%a", folder) == "700\n"
        search = ["grep", "-rlFf", "-", "/run/ray/session_latest/logs"]
        assert node.try_run(*search, input="\n".join(tokens)).returncode == 1
        assert node.try_run(*search, input="external connectivity").stdout == ""
        assert "external connectivity" not in node.log()
        assert not [token for token in tokens if token in " ".join(node.command_lines())]

    assert cluster.services()
    assert len(cluster.folders()) == 2
    assert ask("s.close()") is None
    assert (cluster.services(), cluster.folders()) == ([], [])
    assert "closed" in ask("s.refresh()")

    # With GPUs, the head has none, and so a coordinator alone.
    assert ask(start("") + "; example(s)") is None
    served = [worker] if on_gpus else [head, worker]
    assert cluster.printed == [f"{node.ip} holds version 1" for node in served]
    names = ask("answer = [one.name for one in unstick.Client(s.address).sidecars()]")
    assert names == (["worker/cuda:0", "worker/cuda:1"] if on_gpus else ["head/cpu", "worker/cpu"])
    if on_gpus:
        assert "NCCL 2.99.9" in worker.run(
            "unstick", "status", f"--address={ask('answer = s.address')}"
        )
    cluster.send("import os; os.kill(os.getpid(), 9)")
    eventually(lambda: not cluster.services())
