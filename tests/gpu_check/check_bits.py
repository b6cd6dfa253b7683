"""The kernels' bits, against the known answers and against the CPU."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from kernel_workload import any_masters, run_workload

import unstick
from support.torch_ranks import rounded, same

DATA = Path(__file__).with_name("data")


def tensor_of(words, size, device):
    array = np.array([int(word, 16) for word in words.split()], f"<u{size}")
    return torch.from_numpy(array.view(f"<i{size}")).to(device)


def from_index(data, case):
    """The shape only has to be large enough for any index."""
    first = int(case["first_index"])
    return unstick.Shard(data, [2, 2**62, 2], start=first)


def test_the_rounding_vectors(device, record_property):
    if device.type == "cuda":
        record_property("card", torch.cuda.get_device_name(device))
    for case in json.loads((DATA / "rounding-vectors.json").read_text())["cases"]:
        masters = tensor_of(case["fp32"], 4, device).view(torch.float32)
        for mode in ("stochastic", "held", "nearest"):
            out = torch.empty_like(masters, dtype=torch.bfloat16)
            options = {"name": case["name"], "seed": int(case["seed"]), "step": int(case["step"])}
            unstick.round_into(out, from_index(masters, case), mode=mode, **options)
            assert same(out, tensor_of(case[mode], 2, "cpu")), (case["name"], mode)


def test_the_digest_vectors(device):
    for case in json.loads((DATA / "digest-vectors.json").read_text())["cases"]:
        data = tensor_of(case["elements"], case["element_size"], device)
        assert unstick.digest(from_index(data, case)) == int(case["digest"], 16)


def test_odd_shapes_and_views_against_the_cpu(device):
    run_workload(device)


def test_many_thread_blocks_against_the_cpu(device):
    masters = any_masters((1 << 26 if device.type == "cuda" else 1 << 20) + 5)
    # A thread that meets an extreme leaves the hot loop's result aside.
    masters[masters.numel() // 8 :].nan_to_num_(0.0, 1.0, -1.0).clamp_(-1, 1)
    expected = rounded(masters, "w", 5)
    for _ in range(3):  # A race would not show every time.
        out = rounded(masters.to(device), "w", 5)
        assert same(out, expected)
        assert unstick.digest(out) == unstick.digest(expected)


def test_fp16_against_pytorchs_cast(device):
    masters = torch.arange(0x3200_0000, 0x4800_0000, 0x100, dtype=torch.int32).view(torch.float32)
    masters = torch.cat([masters, -masters])
    out = torch.empty_like(masters, dtype=torch.float16, device=device)
    unstick.round_into(out, masters.to(device), name="w", step=0, mode="fp16")
    assert same(out, masters.half())


@pytest.mark.parametrize("mode", ["stochastic", "nearest"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_fp8_bytes_and_values_against_the_cpu(device, mode, dtype):
    masters = torch.randn(3_000_001) * torch.randn(3_000_001).exp() / 16
    results = [torch.empty_like(masters, dtype=dtype, device=where) for where in ("cpu", device)]
    for out in results:
        options = {"name": "w", "step": 3, "mode": mode, "format": "fp8"}
        unstick.round_into(out, masters.to(out.device), **options)
    assert torch.equal(results[0], results[1].cpu())
    assert unstick.digest(results[0]) == unstick.digest(results[1])


def test_a_sidecars_counts_and_refusals_against_the_cpu(device, serve):
    masters = torch.nan_to_num(any_masters(3_000_001), 0.0, 1.0, -1.0)
    bad = masters.clone()
    bad[[1_234_567, 2_999_999]] = torch.nan
    records = []
    for where in ("cpu", device):
        with unstick.Publisher(serve(on=where).address) as trainer:
            versions = [trainer.publish({"w": masters.to(where)}, step) for step in (1, 2)]
            with pytest.raises(unstick.RefusedError, match="at index 1234567,"):
                trainer.publish({"w": bad.to(where)}, 3)
        records.append([(version.digest, version.counts) for version in versions])
    assert records[0] == records[1]
    assert records[0][1][1].saturated > 0
