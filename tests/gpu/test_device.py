"""Choosing a GPU, handing its memory back, and scripted failures of CUDA and NCCL."""

import functools
import os
import signal
import subprocess

import numpy as np
import pytest

import unstick
from support import contract, wire
from support.gpu import DeviceArray, allocations, linked, uuid
from support.sidecar import EXECUTABLE, eventually, fails
from support.weights import BF16, fetch, masters, publish, same

MIB = 1 << 20
W = masters(2 * MIB)
TABLE = 2 * MIB  # A process's table of jobs, which is the least that the driver gives.


@functools.cache
def expected(step):
    return contract.stochastic(W, "w", tick=step)


def log_of_start(short_path, **variables):
    words = [EXECUTABLE, "serve", "--listen", f"unix:{short_path}/s"]
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=os.environ | variables
    ) as process:
        process.stdout.readline()
        process.terminate()
        return process.stderr.read()


def test_without_a_driver_auto_says_why_and_cuda_is_an_error(short_path, monkeypatch):
    monkeypatch.setenv("UNSTICK_CUDA_DRIVER", str(short_path / "missing.so"))
    assert "device cpu (" in (log := log_of_start(short_path))
    assert "since no GPU is usable: " in log
    assert ("there is a GPU" in log) == os.path.exists("/dev/nvidiactl")
    assert "--device cuda:0: " in fails("serve", "--device", "cuda:0")
    assert "--devices all needs a GPU" in fails("host")


def test_auto_takes_the_first_visible_gpu(double, short_path):
    log = log_of_start(short_path, CUDA_VISIBLE_DEVICES="2,0")
    assert "device cuda:0 (GPU double 2, sm_90), the first GPU that this process sees" in log


@pytest.mark.parametrize(
    ("variables", "fault", "message"),
    [
        ({"CUDA_VISIBLE_DEVICES": "1"}, None, "there is no GPU 1: this process sees 1 GPU"),
        ({"CUDA_VISIBLE_DEVICES": ""}, None, "cuInit: no CUDA-capable device"),
        ({"GPU_DOUBLE_OLD": "1"}, None, "is sm_70, and the kernels need sm_80"),
        ({}, ("cuModuleLoadData", 222), "cannot load the kernels: cuModuleLoadData"),
        ({"GPU_DOUBLE_DRIVER_VERSION": "11080"}, None, "update the driver to 5"),
        ({}, ("cuLaunchKernel", "corrupt always"), "fails its self-check"),
    ],
)
def test_a_gpu_that_is_not_usable_is_an_error(double, variables, fault, message):
    if fault:
        double.script(*fault)
    assert message in fails("serve", "--device", "cuda:1", env=os.environ | variables)


@pytest.mark.parametrize(
    "call",
    [
        "cuMemCreate",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
        "cuMemExportToShareableHandle",
        "cuMemHostRegister",
        "cuMemHostGetDevicePointer",
        "cuMemcpyHtoDAsync",
        "cuLaunchKernel",
        "cuMemcpyDtoHAsync",
    ],
)
def test_a_failed_call_refuses_the_step_by_name_and_leaks_nothing(double, serve, call):
    sidecar = serve("--device", "cuda:0")
    small = {"w": W[:1000]}
    publish(sidecar, small, 1)
    double.script(call, 2)
    with pytest.raises(unstick.ExhaustedError, match=f"{call}: out of memory"):
        publish(sidecar, small, 2)
    assert same(fetch(sidecar)["w"], expected(1)[:1000])
    assert publish(sidecar, small, 2) == 2
    assert allocations(sidecar.process.pid) == [TABLE] * 3


@pytest.mark.parametrize(
    ("call", "fault", "message"),
    [
        ("cuLaunchKernel", "hang", "waited 2 s for cuda:0 to finish"),
        ("cuEventQuery", 700, "CUDA error 700"),
    ],
)
def test_a_sidecar_whose_gpu_hangs_or_faults_commits_nothing_and_exits(
    double, serve, call, fault, message, capfd
):
    sidecar = serve("--device", "cuda:0", "--device-timeout", "2")
    double.script(call, fault)
    with pytest.raises(unstick.UnstickError):
        publish(sidecar, {"w": W[:1000]}, connect_timeout=2)
    assert sidecar.process.wait(30) == 1
    assert message in capfd.readouterr().err.split("unstick: the GPU has failed: ")[1]
    sidecar.start()
    assert publish(sidecar, {"w": W[:1000]}) == 1


@pytest.fixture
def peer_timeout():
    return "4"


@pytest.fixture
def pair(double, serve, request, peer_timeout):
    flags = ["--bucket-size", "1MiB", "--within-host", getattr(request, "param", "link")]
    a = serve("--device", "cuda:0", "--name", "a", "--peer-timeout", peer_timeout, *flags)
    b = serve("--device", "cuda:1", "--name", "b", "--join", a.address, *flags)
    return linked(a, b) if "link" in flags else (a, b)


@pytest.mark.parametrize("pair", ["link", "map"], indirect=True)
def test_release_frees_the_gpu_in_every_process_and_work_goes_on(pair):
    a, b = pair
    source, near, far = DeviceArray(W), *(DeviceArray(0 * W.astype(BF16), g) for g in (0, 1))
    with (
        unstick.Publisher(a.address) as trainer,
        unstick.Subscriber(a.address) as colocated,
        unstick.Subscriber(b.address) as remote,
        unstick.Client(a.address) as client,
    ):

        def load(step):
            assert colocated.load_into({"w": near}) == remote.load_into({"w": far}) == step
            assert same(near.read(), expected(step))
            assert same(far.read(), expected(step))

        def only_tables_are_left():
            links = [allocations(pid) for sidecar in pair for pid in sidecar.children()]
            return not any(links) and all(allocations(s.process.pid) == [TABLE] for s in pair)

        for step in (1, 4):
            trainer.publish({"w": source}, step)
            load(step)
            assert set(allocations(os.getpid())) == {TABLE}
            trainer.publish({"w": source}, step + 1)
            remote.load_into({"w": far})  # No round is then under way.
            client.release_device()
            assert b.json("release", "--gpu", uuid(1))["released"]
            assert only_tables_are_left()
            load(step + 1)
            version = trainer.publish({"w": source}, step + 2)
            assert version.counts.changed == np.sum(expected(step + 1) != expected(step + 2))
            eventually(only_tables_are_left)
            client.reclaim_device(0), client.reclaim_device(1)
            assert allocations(a.process.pid) == [TABLE, 4 * MIB]
            load(step + 2)
    assert "no sidecar serves the GPU" in a.fails("release", "--gpu", uuid(3))


def test_release_does_not_claim_memory_that_a_load_still_has(double, serve):
    sidecar = serve("--device", "cuda:0")
    publish(sidecar, {"w": W[:1000]})
    with wire.subscriber(sidecar) as slow:
        assert wire.start_load(slow, 1000, gpu=uuid(0))[1].buffer.on_gpu
        assert "let go of 2.0 MiB on the GPU" in sidecar.fails("release", "--timeout", "0.2")
        assert wire.acknowledge(slow, contract.digest(expected(1)[:1000])).HasField("acknowledged")
    assert sidecar.json("release")["gpu_used"] == 0


@pytest.mark.parametrize(
    ("call", "fault", "peer_timeout", "reason"),
    [
        ("ncclCommInitRankConfig", 2, "4", "ncclCommInitRankConfig: an error of the double"),
        ("ncclCommInitRankConfig", "hang", "2", "waited 8 s for"),
        ("ncclSend", 3, "4", "the link of sidecar 'a' failed: ncclSend"),
        ("ncclRecv", "hang", "2", "waited 2 s for a transfer from sidecar 'a' to 'b'"),
        ("cuMemImportFromShareableHandle", 999, "4", "failed: cuMemImportFromShareableHandle"),
    ],
)
def test_one_failure_of_nccl_costs_a_generation_and_no_load(double, pair, call, fault, reason):
    a, b = pair
    publish(a, {"w": W})
    if call == "ncclCommInitRankConfig":  # Only new links make that call.
        os.kill(*b.children(), signal.SIGKILL)
        eventually(lambda: not a.children())
    double.script(call, fault)
    assert same(fetch(b)["w"], expected(1))
    assert double.fired(call)
    assert reason in a.json("status")["last_link_failure"]


def test_a_lasting_failure_of_nccl_fails_the_load_with_the_cause(double, pair):
    a, b = pair
    publish(a, {"w": W})
    double.script("ncclRecv", "2 always")
    with pytest.raises(unstick.UnstickError, match=r"from sidecar 'a': 3 attempts .* ncclRecv"):
        fetch(b)
    double.clear("ncclRecv")
    assert same(fetch(b)["w"], expected(1))


def test_a_bit_that_flips_in_transit_never_reaches_the_engine(double, pair):
    a, b = pair
    publish(a, {"w": W})
    out = np.zeros(W.size, BF16)
    with unstick.Subscriber(b.address) as engine:
        double.script("ncclRecv", "corrupt")
        with pytest.raises(unstick.WrongWeightsError, match="tensor 'w' was damaged on its way"):
            engine.load_into({"w": out})
        assert not out.any()
        engine.load_into({"w": out})
    assert same(out, expected(1))


def test_two_sidecars_share_a_gpu_only_with_different_host_ids(double, serve):
    a = serve("--device", "cuda:0", "--within-host", "link")
    publish(a, {"w": W[:1000]})
    twin = serve("--device", "cuda:0", "--join", a.address)
    with pytest.raises(unstick.UnstickError, match="Duplicate GPU detected"):
        fetch(twin)
    twin.stop()
    twin = serve("--device", "cuda:0", "--join", a.address, env={"NCCL_HOSTID": "other"})
    assert same(fetch(twin)["w"], expected(1)[:1000])


@pytest.mark.parametrize(
    ("flags", "variables", "message"),
    [
        ([], {"GPU_DOUBLE_NCCL_VERSION": "22703"}, "would link by NCCL 2.27.3, but '"),
        ([], {"GPU_DOUBLE_NCCL_VERSION": "21304"}, "NCCL 2.13.4 is too old"),
        (["--nccl", "/missing/libnccl.so.2"], {}, "cannot load NCCL (/missing/libnccl.so.2"),
        (["--nccl", "libm.so.6"], {}, "libm.so.6 has no ncclGetVersion"),
    ],
)
def test_the_wrong_nccl_is_explained(pair, flags, variables, message):
    words = ["serve", "--device", "cuda:2", "--join", pair[0].address, *flags]
    assert message in fails(*words, env=os.environ | variables)


def test_cpus_and_gpus_do_not_mix(pair):
    words = ["serve", "--device", "cpu", "--join", pair[0].address]
    assert "all sidecars must be on GPUs or all on CPUs" in fails(*words)


def test_only_sidecars_that_need_a_link_need_nccl(double, serve, tmp_path):
    (tmp_path / "libnccl.so.2").write_text("It hides this machine's own.")
    without = {"UNSTICK_NCCL": "", "LD_LIBRARY_PATH": str(tmp_path)}
    first = serve("--device", "cuda:0", env=without)
    neighbour = serve("--device", "cuda:1", "--join", first.address, env=without)
    publish(first, {"w": W})
    assert same(fetch(neighbour)["w"], expected(1))
    words = ["serve", "--device", "cuda:2", "--join", first.address, "--within-host", "link"]
    assert "can have no link: cannot load NCCL" in fails(*words)
