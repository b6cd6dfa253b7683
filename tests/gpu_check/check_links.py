"""Real NCCL between two sidecars, or Gloo on CPUs, and mapping in place of either."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.sidecar import eventually
from support.torch_ranks import Engine, Trainer


@pytest.fixture(params=["link", "map"])
def way(request):
    return request.param


@pytest.fixture
def pair(device, serve, way):
    """On two GPUs if there are two. Otherwise NCCL is told that they are on two hosts."""
    other, variables = device, [{}, {}]
    if device.type == "cuda" and torch.cuda.device_count() > 1:
        other = torch.device("cuda", (device.index + 1) % torch.cuda.device_count())
    elif device.type == "cuda":
        variables = [{"NCCL_HOSTID": f"unstick-{n}", "NCCL_SOCKET_IFNAME": "lo"} for n in "ab"]
    flags = ["--bucket-size", "1MiB", "--within-host", way]
    a = serve("--name", "a", "--peer-timeout", "10", *flags, env=variables[0])
    b = serve("--name", "b", "--join", a.address, *flags, on=other, env=variables[1])
    return (a, device), (b, other)


def test_both_ways_and_after_a_link_and_a_sidecar_are_killed(pair, way, stack, record_property):
    (a, _), (b, _) = pair
    trainers = [Trainer(s.address, where, rank, 2) for rank, (s, where) in enumerate(pair)]
    engines = [Engine(s.address, where, rank, 2) for rank, (s, where) in enumerate(pair)]
    for client in trainers + engines:
        stack.callback(client.close)

    def step_through(step):
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda trainer: trainer.publish(step), trainers))
            assert list(pool.map(Engine.load, engines)) == [step, step]

    step_through(1)
    failure = a.json("status")["last_link_failure"]
    if way == "link":
        eventually(lambda: a.member("a")["bytes_received"] and a.member("b")["bytes_received"])
        record_property("link", "{link} over {network}".format_map(a.member("b")))
        assert failure is None
    else:  # Not all GPUs can map each other.
        record_property("mapping", failure or "works")
        assert failure.endswith("it uses its link instead") if b.children() else failure is None
    for link in b.children():
        os.kill(link, signal.SIGKILL)
    step_through(2)
    b.restart()
    step_through(3)
