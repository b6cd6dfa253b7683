"""From a trainer through a sidecar to an engine, each in its own process."""

import statistics
import time

import pytest
import torch

import unstick
from support.torch_ranks import Engine, Trainer, masters, rounded, same


def step_through(trainer, engine, step):
    trainer.begin("publish", step).result()
    assert engine.begin("load").result() == step


@pytest.mark.parametrize("segments", ["False", "True"])
def test_before_and_after_a_kill_with_expandable_segments(
    device, serve, spawn, monkeypatch, segments
):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{segments}")
    sidecar = serve("--chunk-size", "1MiB")
    trainer, engine = (
        spawn(Trainer, sidecar.address, device),
        spawn(Engine, sidecar.address, device, 1, 2),
    )
    for step in (1, 2, 3):
        step_through(trainer, engine, step)
    sidecar.restart()
    step_through(trainer, engine, 4)


@pytest.mark.parametrize("hold", ["device", "host"])
def test_host_and_device_tensors_with_versions_held_on_the(device, serve, stack, hold):
    sidecar = serve("--hold", hold)
    engines = [Engine(sidecar.address, where, 0, 3) for where in (device, "cpu")]
    for step, where in enumerate((device, "cpu"), 1):
        trainer = Trainer(sidecar.address, where)
        stack.callback(trainer.close)
        trainer.publish(step)
        assert [engine.load() for engine in engines] == [step, step]
        trainer.close()
    for engine in engines:
        engine.close()


def test_order_against_a_busy_stream(device, serve):
    address, on_gpu = serve().address, device.type == "cuda"
    finals = [masters(step)["embed"].to(device) for step in (0, 1)]
    source = torch.zeros_like(finals[0])
    target = torch.zeros_like(source, dtype=torch.bfloat16)
    busy = torch.cuda._sleep if on_gpu else lambda cycles: None
    module = torch.get_device_module(device)
    with unstick.Publisher(address) as trainer, unstick.Subscriber(address) as engine:
        # Twice, since whatever is loaded at its first use waits for all streams.
        for step, final in enumerate(finals):
            module.synchronize()
            with module.stream(module.Stream()):
                busy(10**9)
                source.copy_(final)
                trainer.publish({"embed": source}, step)
                busy(10**9)
                target.fill_(1)
                engine.load_into({"embed": target})
            module.synchronize()
            assert same(target, rounded(final.cpu(), "embed", step))


def llama_2_7b(layers, shrink):
    width, wide, words = 4096 // shrink, 11008 // shrink, 32000 // shrink
    layer = dict.fromkeys("qkvo", (width, width)) | dict.fromkeys(("norm1", "norm2"), (width,))
    layer |= {"gate": (wide, width), "up": (wide, width), "down": (width, wide)}
    shapes = {f"{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    return shapes | {"embed": (words, width), "head": (words, width), "norm": (width,)}


def test_the_time_of_a_whole_sync_of_llama_2_7bs_shapes(device, serve, record_property):
    address, layers, shrink = serve().address, 32, 64  # Tiny on the CPU.
    if device.type == "cuda":
        # Masters, two versions and an engine take 10 bytes a weight. All of it needs 67 GiB.
        room = (torch.cuda.mem_get_info(device)[0] - (6 << 30)) // 10
        layers, shrink = max(1, min(layers, room // 202_400_000)), 1
    shapes = llama_2_7b(layers, shrink)
    model = {name: torch.randn(shape, device=device).mul_(0.02) for name, shape in shapes.items()}
    out = {name: torch.zeros_like(w, dtype=torch.bfloat16) for name, w in model.items()}
    times = []
    with unstick.Publisher(address) as trainer, unstick.Subscriber(address) as engine:
        for step in range(7):
            start = time.perf_counter()
            trainer.publish(model, step)
            middle = time.perf_counter()
            engine.load_into(out)
            times.append((middle - start, time.perf_counter() - middle))
    assert same(out["0.down"], rounded(model["0.down"].cpu(), "0.down", 6))
    publish, load = (1000 * statistics.median(stage) for stage in zip(*times[2:], strict=True))
    size = f"{layers} of 32 layers, {sum(w.numel() for w in model.values()):,} weights"
    record_property("times", f"{size}: publish {publish:.1f} ms, verified load {load:.1f} ms")


def test_memory_is_handed_back_and_taken_again(gpu, serve):
    address = serve().address
    source = 0.02 * torch.randn(1 << 28, device=gpu)
    expected = rounded(source, "w", 1)
    target = torch.zeros_like(expected)
    with (
        unstick.Publisher(address) as trainer,
        unstick.Subscriber(address) as engine,
        unstick.Client(address) as client,
    ):
        trainer.publish({"w": source}, 1)
        engine.load_into({"w": target})
        before, _ = torch.cuda.mem_get_info()
        client.release_device()
        assert torch.cuda.mem_get_info()[0] - before >= expected.nbytes
        for _ in range(2):
            engine.load_into({"w": target.zero_()})
            assert torch.equal(target, expected)
            client.reclaim_device()
