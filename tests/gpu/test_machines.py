"""Machines as users have them: drivers, compute modes, MIG, MPS, and NCCL from pip."""

import os
import signal
import subprocess
import sys
import threading
import types

import pytest
import torch

import unstick
from support import contract
from support.gpu import DeviceArray, Offloader, installed_nccl, linked, new_stream, pinned, uuid
from support.sidecar import eventually, fails, is_running
from support.weights import fetch, masters, publish, same
from unstick.trainer.options import Options
from unstick.trainer.ranks import Ranks
from unstick.trainer.sidecars import JobSidecars, RankDevice, check_whole_gpus

W = masters(100_000)
EXPECTED = contract.stochastic(W, "w", tick=1)
LINK = ["--within-host", "link"]


@pytest.mark.parametrize(
    ("variables", "problem"),
    [
        ({"GPU_DOUBLE_DRIVER_VERSION": "11080"}, "the driver runs CUDA 11.8 at most"),
        ({"GPU_DOUBLE_OLD": "1"}, "is sm_70"),
        ({"GPU_DOUBLE_COMPUTE_MODE": "3"}, "EXCLUSIVE_PROCESS"),
        ({"CUDA_VISIBLE_DEVICES": "GPU-of-another-host"}, "no CUDA-capable device"),
        ({"CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_auto_warns_of_a_gpu_that_it_passes_over(double, serve, log, variables, problem):
    sidecar = serve("--device", "auto", env=variables)
    said = sidecar.json("status")["sidecar"]
    assert said["device"] == "cpu"
    status = sidecar.cli("status")
    assert sidecar.stop() == 0  # Its log is then whole.
    if problem is None:
        assert said["gpu_problem"] is None
        assert " warning " not in log()
    else:
        assert problem in said["gpu_problem"]
        assert (
            f"warning there is a GPU, but this sidecar runs on the CPU: {said['gpu_problem']}"
            in log()
        )
        assert f"though it has a GPU: {said['gpu_problem']}" in status


@pytest.mark.parametrize("mode", ["2", "3"])
def test_a_gpu_for_one_process_is_refused_before_the_sidecar_takes_it(double, monkeypatch, mode):
    monkeypatch.setenv("GPU_DOUBLE_COMPUTE_MODE", mode)
    double.record()
    assert f"`nvidia-smi -i {uuid(0)} -c DEFAULT`" in fails("serve", "--device", "cuda:0")
    assert double.callers("cuDevicePrimaryCtxRetain") == []


@pytest.fixture
def under_mps(double, serve, monkeypatch):
    monkeypatch.setenv("GPU_DOUBLE_MPS", "1")
    monkeypatch.setenv("GPU_DOUBLE_COMPUTE_MODE", "3")  # As NVIDIA advises for MPS.
    a = serve("--device", "cuda:0", "--peer-timeout", "5", *LINK)
    return linked(a, serve("--device", "cuda:1", "--join", a.address, *LINK))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_under_mps_links_abort_before_they_end(double, under_mps, how):
    a, b = under_mps
    publish(a, {"w": W})
    assert same(fetch(b)["w"], EXPECTED)
    links = a.children() + b.children()
    double.record()
    b.stop(how)
    eventually(lambda: not any(map(is_running, links)))
    assert sorted(double.callers("ncclCommAbort")) == sorted(links)


def test_an_abort_that_hangs_costs_only_its_deadline(double, under_mps):
    a, b = under_mps
    publish(a, {"w": W})
    double.script("ncclCommAbort", "hang")
    double.script("ncclRecv", 2)
    assert same(fetch(b)["w"], EXPECTED)
    assert double.fired("ncclCommAbort")


def test_a_mig_instance_works_alone_under_its_own_uuid(double, serve, monkeypatch):
    monkeypatch.setenv("GPU_DOUBLE_MIG", "1")
    alone = serve("--device", "cuda:0")
    name = alone.json("status")["sidecar"]["gpu"]
    assert name == uuid(0).replace("GPU", "MIG").replace("d0", "e0")
    publish(alone, {"w": W})
    assert same(fetch(alone)["w"], EXPECTED)
    assert "it is a MIG instance" in fails("serve", "--device", "cuda:1", "--join", alone.address)
    check_whole_gpus([RankDevice("host", name)] * 2)
    with pytest.raises(unstick.RefusedError, match="among them MIG instances"):
        check_whole_gpus([RankDevice("host", name), RankDevice("host", "MIG-another")])


@pytest.fixture
def pips_nccl(double, tmp_path, monkeypatch):
    monkeypatch.delenv("UNSTICK_NCCL")
    library = installed_nccl(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setenv("GPU_DOUBLE_NCCL_VERSION", "29909")  # No real one has it.
    return library


def test_the_sidecars_of_attach_find_pips_nccl(pips_nccl, monkeypatch):
    monkeypatch.setattr("unstick.trainer.sidecars.uuid_of", str)  # The double sees GPUs by number.
    sidecars = JobSidecars(Ranks(None), torch.device("cuda:1"), Options())
    try:
        status = subprocess.check_output(
            [sys.executable, "-c", "import _unstick_command as c; c.main()", "status"],
            env=os.environ | {"UNSTICK_ADDRESS": sidecars.address},
            text=True,
        )
    finally:
        sidecars.close()
    assert "NCCL 2.99.9" in status


@pytest.mark.parametrize("debug", ["", "INFO"])
def test_nccls_log_is_kept_under_host_and_status_shows_its_network(double, serve, log, debug):
    variables = {"GPU_DOUBLE_INFINIBAND": "mlx5_0:1", "NCCL_DEBUG": debug}
    host = serve("--devices", "cuda:0,cuda:1", *LINK, command="host", env=variables)
    eventually(lambda: host.cli("status").count(" over IB ") == 2)
    assert ("NCCL INFO Using network IB" in log()) == (debug == "INFO")
    serve("--device", "cuda:0", "--join", host.address, *LINK)
    eventually(lambda: "NCCL WARN Duplicate GPU detected" in log())


def test_a_queued_copy_to_pinned_memory_is_waited_for(double, serve):
    sidecar, offloaded = serve(), pinned(0 * W)
    on_gpu = DeviceArray(W)
    on_gpu.copy_to(offloaded)
    assert not offloaded.any()
    publish(sidecar, {"w": offloaded})
    assert same(fetch(sidecar)["w"], EXPECTED)


def test_pinned_memory_needs_no_gpu_that_the_kernels_run_on(double, serve, spawn, monkeypatch):
    monkeypatch.setenv("GPU_DOUBLE_OLD", "1")
    sidecar = serve()
    spawn(Offloader).begin("publish", sidecar.address, W).result()
    assert same(fetch(sidecar)["w"], EXPECTED)


def test_a_background_publish_waits_only_for_what_was_queued_before_it(serve, monkeypatch):
    """Stand-ins for PyTorch's stream, on which a collective that never ends follows."""
    from unstick.trainer.background import in_background

    queued, blocked = [], threading.Event()

    def record_event():
        ahead = list(queued)
        return types.SimpleNamespace(query=lambda: not ahead)

    stream = types.SimpleNamespace(record_event=record_event)
    for name, answer in {"is_initialized": True, "device_count": 1, "current_device": 0}.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", lambda gpu: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: blocked.wait())
    with unstick.Publisher(serve().address, timeout=1) as publisher:
        call = in_background(lambda: publisher.publish({"w": W}, 1))
        queued.append("all-reduce")
        blocked.set()
        assert call.result() == 1


def test_also_on_pytorchs_current_stream(double, serve, monkeypatch):
    """PyTorch cannot run on the double, so stand-ins give its answers about that stream."""
    sidecar, offloaded = serve(), pinned(0 * W, gpu=1)
    on_gpu = DeviceArray(W, gpu=1, stream=new_stream(1))
    on_gpu.copy_to(offloaded)
    answers = iter([lambda: False, lambda: on_gpu.synchronize() or True])
    event = types.SimpleNamespace(query=lambda: next(answers)())
    streams = {1: types.SimpleNamespace(record_event=lambda: event)}
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", streams.__contains__)
    monkeypatch.setattr(torch.cuda, "current_stream", streams.__getitem__)
    publish(sidecar, {"w": torch.from_numpy(offloaded)})
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    assert same(fetch(sidecar)["w"], EXPECTED)
