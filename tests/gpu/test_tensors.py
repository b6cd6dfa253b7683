"""Tensors on a GPU, through the real CUDA host code and the double of the driver."""

import ctypes
import os
import signal

import numpy as np
import pytest

import unstick
from support import contract
from support.gpu import DeviceArray, new_stream, place, read
from support.weights import BF16, fetch, masters, publish, same

pytestmark = pytest.mark.usefixtures("double")

W = masters(37, 301)
VIEWS = {
    "packed": lambda a: a,
    "transposed": lambda a: a.T,
    "columns": lambda a: a[:, 3:200],
    "every third, backwards": lambda a: a[::-1, ::3],
}


def expected(array, step=1):
    return contract.stochastic(array, "w", tick=step)


@pytest.fixture
def cuda(serve):
    return serve("--device", "cuda:0", "--chunk-size", "4096")


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.filterwarnings("ignore:the tensors do not share a GPU")
def test_deltas_reach_tensors_on_the_gpu(cuda, view):
    source = np.ascontiguousarray(view(W))
    out = DeviceArray(np.zeros(W.shape, BF16), view=view)
    options = {"transport": "stream", "deltas": "always", "name": "far"}
    with (
        unstick.Publisher(cuda.address) as trainer,
        unstick.Subscriber(cuda.address, **options) as engine,
    ):
        for step in (1, 2):
            trainer.publish({"w": source}, step)
            engine.load_into({"w": out})
            assert same(view(out.read()), expected(source, step))
        assert cuda.subscriber("far")["bytes_streamed"] < source.size / 4


def test_the_host_cannot_read_the_doubles_memory():
    address, _ = DeviceArray(W).__cuda_array_interface__["data"]
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGSEGV, signal.SIG_DFL)
        ctypes.string_at(address, 4)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGSEGV


@pytest.mark.parametrize("hold", ["device", "host"])
def test_masters_and_targets_may_each_be_on_the_gpu_or_the_host(serve, hold):
    sidecar = serve("--device", "cuda:0", "--chunk-size", "4096", "--hold", hold)
    mask = np.arange(999, dtype=np.int64)
    places = [(0, 0), (0, None), (None, 0), (None, None)]
    with (
        unstick.Publisher(sidecar.address) as trainer,
        unstick.Subscriber(sidecar.address) as engine,
    ):
        for step, (first, second) in enumerate(places * 2, 1):
            version = trainer.publish({"w": place(W, first), "m": place(mask + step, second)}, step)
            out = {"w": place(np.zeros(W.shape, BF16), second), "m": place(0 * mask, first)}
            assert engine.load_into(out) == version == step
            assert same(read(out["w"]), expected(W, step))
            assert same(read(out["m"]), mask + step)
        assert version.counts.changed == np.sum(expected(W, 8) != expected(W, 7))
        # Host tensors need no ring on the GPU, so only versions can be there.
    assert (sidecar.json("status")["sidecar"]["gpu_used"] > 0) == (hold == "device")


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_are_read_and_written_in_place(cuda, view):
    source = DeviceArray(W, view=view)
    publish(cuda, {"w": source})
    target = DeviceArray(np.ones(W.shape, BF16), view=view)
    with unstick.Subscriber(cuda.address) as engine:
        engine.load_into({"w": target})
    wanted = np.ones(W.shape, BF16)
    view(wanted)[...] = expected(view(W)).view(BF16)
    assert same(target.read(), wanted)
    assert same(source.read(), W)
    assert unstick.digest(target) == contract.digest(expected(view(W)).ravel())


def test_a_view_that_is_larger_than_the_scratch_is_digested_in_parts():
    large = masters(2100, 2100)
    assert unstick.digest(DeviceArray(large, view=np.transpose)) == unstick.digest(large.T)


def test_work_that_is_still_on_the_callers_streams_comes_first(cuda):
    source = DeviceArray(0 * W, stream=new_stream(0))
    target = DeviceArray(np.zeros(W.shape, BF16), stream=new_stream(0))
    source.read(), target.read()
    source.write(W)  # The optimizer's step. The double runs neither until it is waited for.
    target.write(np.ones(W.shape, BF16))
    publish(cuda, {"w": source})
    with unstick.Subscriber(cuda.address) as engine:
        engine.load_into({"w": target})
    assert same(target.read(), expected(W))


def test_a_stream_that_hangs_is_named_and_nothing_is_published(cuda, double):
    source = DeviceArray(W, stream=new_stream(0))
    with unstick.Publisher(cuda.address, timeout=0) as trainer:
        double.script("cuEventRecord", "hang")
        with pytest.raises(unstick.DeadlineError, match="the work on the caller's stream"):
            trainer.publish({"w": source}, 1)
        assert trainer.publish({"w": DeviceArray(W)}, 1) == 1


@pytest.mark.parametrize("mode", ["stochastic", "held", "nearest"])
def test_rounding_and_digests_in_process_equal_the_cpus(mode):
    on_cpu, on_gpu = np.zeros((9, 100), BF16), DeviceArray(np.zeros((9, 100), BF16), gpu=2)
    part = np.ascontiguousarray(W[5:14, 1:101])
    for out, data in ((on_cpu, part), (on_gpu, DeviceArray(part, gpu=2))):
        shard = unstick.Shard(data, W.shape, offset=(5, 1))
        unstick.round_into(out, shard, name="w", step=3, seed=9, mode=mode)
    assert same(on_gpu.read(), on_cpu)
    assert unstick.digest(on_gpu) == unstick.digest(on_cpu) != unstick.digest(0 * on_cpu)
    with pytest.raises(unstick.RefusedError, match="must be on one device"):
        unstick.round_into(on_gpu, part, name="w", step=3)


@pytest.mark.parametrize(
    ("device", "transport", "gpus"),
    [
        ("cpu", "shared", (0, 0)),
        ("cuda:0", "stream", (0, 0)),
        ("cuda:0", "shared", (1, 1)),
        ("cuda:0", "shared", (0, 1)),
    ],
)
def test_a_detour_through_host_memory_works_and_warns(serve, device, transport, gpus):
    sidecar = serve("--device", device, "--chunk-size", "4096")
    view = VIEWS["columns"]
    source = {"w": DeviceArray(W, gpus[0], view=view), "v": DeviceArray(W, gpus[1])}
    with pytest.warns(unstick.UnstickWarning, match="pass through host memory"):
        publish(sidecar, source, transport=transport)
    out = {
        "w": DeviceArray(np.zeros(W.shape, BF16), gpus[1], view=view),
        "v": DeviceArray(np.zeros(W.shape, BF16), gpus[0]),
    }
    with (
        unstick.Subscriber(sidecar.address, transport=transport) as engine,
        pytest.warns(unstick.UnstickWarning, match="pass through host memory"),
    ):
        engine.load_into(out)
    assert same(view(out["w"].read()), expected(view(W)))
    assert same(out["v"].read(), contract.stochastic(W, "v", tick=1))


def test_a_nan_on_the_gpu_is_refused_by_index(cuda):
    publish(cuda, {"w": DeviceArray(W)})
    bad = W.copy()
    bad[20, 7] = np.nan
    with pytest.raises(unstick.RefusedError, match=r"element \[20, 7\]"):
        publish(cuda, {"w": DeviceArray(bad)}, 2)
    assert same(fetch(cuda)["w"], expected(W))


def test_an_array_that_only_claims_to_be_on_a_gpu_is_refused():
    class Impostor:
        __cuda_array_interface__ = W.__array_interface__

    with pytest.raises(unstick.RefusedError, match="is not in a GPU's memory"):
        unstick.digest(Impostor())
