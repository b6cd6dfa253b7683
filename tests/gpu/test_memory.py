"""What a sidecar takes of its GPU and when, by the double's made-up sizes."""

import re

import pytest
import torch

import unstick
from support import contract
from support.gpu import DeviceArray, linked
from support.sidecar import eventually
from support.weights import fetch, masters, publish, same

MIB = 1 << 20
W = masters(8 * MIB)
SIDECAR = 200 + 2  # A context without its stacks, and a table of jobs.


@pytest.mark.parametrize(("channels", "connections"), [(None, 3 * 4 * 12), ("32", 3 * 32 * 12)])
def test_links_take_their_memory_at_the_start_and_little_of_it(
    double, serve, monkeypatch, channels, connections
):
    if channels:  # NCCL's own default, as a user may still ask for.
        monkeypatch.setenv("NCCL_MAX_NCHANNELS", channels)
    flags = ["--within-host", "link"]
    first = serve("--device", "cuda:0", *flags)
    others = [serve("--device", f"cuda:{n}", "--join", first.address, *flags) for n in (1, 2, 3)]
    linked(first, *others)
    link = 400 + 32 + connections
    eventually(lambda: double.used(3) == SIDECAR + link)
    publish(first, {"w": W})
    assert same(fetch(others[-1])["w"], contract.stochastic(W, "w", tick=1))
    eventually(lambda: double.used(3) == SIDECAR + link)


def test_sidecars_of_one_host_make_no_link(double, serve):
    first = serve("--device", "cuda:0", "--peer-timeout", "1")
    second = serve("--device", "cuda:1", "--join", first.address)
    double.record()
    for step in (1, 2):
        publish(first, {"w": W}, step)
        assert same(fetch(second)["w"], contract.stochastic(W, "w", tick=step))
    assert double.callers("ncclCommInitRankConfig") == []
    assert double.used(1) == SIDECAR


@pytest.mark.parametrize(
    ("free", "advice"),
    [
        (68, None),
        (50, "--chunk-size 16MiB"),
        (36, "--hold host"),
        (20, "--hold host --chunk-size 16MiB"),
    ],
)
def test_a_job_that_does_not_fit_is_told_the_setting_with_which_it_does(
    double, serve, free, advice
):
    weights = {"w": DeviceArray(W)}

    def start(*flags):
        sidecar = serve("--device", "cuda:0", "--memory-budget", "1GiB", *flags)
        double.fill(0, leaving=free)
        return sidecar

    sidecar = start()
    if advice is not None:
        with pytest.raises(unstick.ExhaustedError, match=f"but only {free}.0 MiB is free") as told:
            unstick.Publisher(sidecar.address, expect=weights)
        assert re.search("start the sidecars with (.*), or set", str(told.value))[1] == advice
        sidecar.stop()
        double.fill(0, leaving=1000)
        sidecar = start(*advice.split())
    with unstick.Publisher(sidecar.address, expect=weights) as trainer:
        assert [trainer.publish(weights, step) for step in (1, 2, 3)] == [1, 2, 3]


def test_attach_is_told_at_once_and_a_relaunch_finds_its_own_room(double, serve):
    model = torch.nn.Linear(4096, 2048, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    sidecar = serve("--device", "cuda:0")
    double.fill(0, leaving=30)
    with pytest.raises(unstick.ExhaustedError, match="UNSTICK_HOLD=host"):
        unstick.attach(model, optimizer, address=sidecar.address)
    double.fill(0, leaving=34)
    for _ in range(2):
        with unstick.attach(model, optimizer, address=sidecar.address) as bridge:
            assert bridge.publish() == 1


def test_a_publish_is_one_chunk_with_three_launches_and_three_waits(double, serve):
    sidecar = serve("--device", "cuda:0")
    weights = {f"w{i}": DeviceArray(W[: 100_000 + i]) for i in range(50)}
    with unstick.Publisher(sidecar.address) as trainer:
        trainer.publish(weights, 1)
        double.record()
        trainer.publish(weights, 2)
    assert len(double.callers("cuLaunchKernel")) == 3
    assert len(double.callers("cuEventRecord")) == 3
