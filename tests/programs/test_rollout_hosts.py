"""The main job: GRPO on two FSDP2 ranks, with rollout processes on three other hosts.

It trains a small generated model, or the one that UNSTICK_TEST_MODEL names.
"""

import io
import json
import os
import re
import runpy
import subprocess
import sys

import pytest
import torch

import unstick
from support.network import Network
from support.sidecar import ROOT

EXAMPLE = ROOT / "examples/grpo"
STEPS = 2
POST = """import sys, urllib.request
sys.stdout.buffer.write(urllib.request.urlopen(sys.argv[1], sys.argv[2].encode()).read())"""


@pytest.fixture
def network():
    with Network() as made:
        yield made


@pytest.fixture
def model(tmp_path):
    source = runpy.run_path(ROOT / "examples/demo/model_source.py")
    if name := os.environ.get("UNSTICK_TEST_MODEL"):
        folder = source["find_model"](name, tmp_path)
        assert folder != tmp_path, f"the hub cannot be reached for {name}"
        return folder
    return source["generate"](tmp_path)


def start(network, words, sidecar):
    variables = os.environ | {"UNSTICK_ADDRESS": sidecar.address, "CUDA_VISIBLE_DEVICES": ""}
    variables |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables["no_proxy"] = "*"
    process = subprocess.Popen([*map(str, words)], env=variables, stdout=subprocess.PIPE, text=True)
    network.enter_context(process)
    network.callback(process.terminate)
    return process


def weights_at(url, inside, names):
    words = [*inside, sys.executable, "-c", POST, f"{url}/weights", json.dumps({"names": names})]
    answer = subprocess.check_output(words, env=os.environ | {"no_proxy": "*"})
    return torch.load(io.BytesIO(answer))


@pytest.mark.timeout(600)
def test_all_hosts_are_verified_on_the_trainers_bits_which_leave_it_once(network, serve, model):
    head_ip, on_head = network.add_host()
    head = serve("--name", "head", "--listen", f"{head_ip}:7316", "--insecure", prefix=on_head)
    urls = {}
    for name in "abc":
        ip, inside = network.add_host()
        sidecar = serve("--name", name, "--join", f"{head_ip}:7316", prefix=inside)
        words = [*inside, sys.executable, EXAMPLE / "rollout_server.py", "--model", model]
        start(network, [*words, "--listen", f"{ip}:7400", "--name", f"rollout-{name}"], sidecar)
        urls[name] = f"http://{ip}:7400"

    words = [*on_head, sys.executable, "-m", "torch.distributed.run", "--standalone"]
    words += ["--local-addr", "127.0.0.1", "--nproc-per-node", 2, EXAMPLE / "train.py"]
    words += ["--model", model, "--steps", STEPS, "--rollouts", *urls.values()]
    trainer = start(network, words, head)
    output = trainer.communicate()[0]
    print(output)
    assert trainer.returncode == 0
    sent, _ = network.traffic(head_ip)

    with unstick.Client(head.address) as client:
        status, manifest = client.status(), client.manifest()
    version = status.current
    assert (version.number, version.step, version.world_size) == (STEPS + 1, STEPS, 2)
    assert re.search(rf"^ +{STEPS} +{version.number} +{version.digest[:8]} ", output, re.MULTILINE)
    assert output.count(f"version {version.number}, by read-back") == 2 + len(urls)
    rollouts = {one.sidecar: one for one in status.subscribers if one.name.startswith("rollout-")}
    assert set(rollouts) == set(urls)
    for one in rollouts.values():
        assert (one.held, one.verification) == (version, "read-back")
        assert one.tensors >= len(manifest)

    # Apart from what the status says: the second layer, as each process computes with it.
    served = {
        tensor.name: torch.empty(tensor.shape, dtype=torch.bfloat16)
        for tensor in manifest
        if ".layers.1." in tensor.name
    }
    assert served
    with unstick.Subscriber(head.address, transport="stream") as subscriber:
        assert subscriber.load_into(served).digest == version.digest
    for url in urls.values():
        held = weights_at(url, on_head, list(served))
        assert all(torch.equal(a, b) for a, b in zip(held, served.values(), strict=True))

    models_a_version = sent / version.bytes / version.number
    print(f"The trainer's host sent {models_a_version:.3f} models for each version.")
    # A megabyte is for the control messages, which do not shrink with the model.
    assert sent <= 1.1 * version.bytes * version.number + 1e6
