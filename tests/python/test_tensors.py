"""What callers may pass: PyTorch and NumPy, in any dtype and with any strides."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import unstick
from support import contract
from support.weights import BF16, chunk, fetch, masters, publish, same

BASE = masters(12, 10, 37)
VIEWS = {
    "transposed": lambda a: a.swapaxes(0, 2),
    "stepped": lambda a: a[::2, 1:, ::3],
    "inner rows": lambda a: a[:, 2:5],
    "one column": lambda a: a[:, 3, 4],
}


def bits(tensor):
    return tensor.detach().contiguous().view(torch.uint16).numpy()


@pytest.mark.parametrize("view", VIEWS)
def test_non_contiguous_torch_tensors(sidecar, transport, view):
    cut = VIEWS[view]
    publish(sidecar, {"w": cut(torch.from_numpy(BASE))}, transport=transport)
    storage = torch.zeros(BASE.shape, dtype=torch.bfloat16)
    with unstick.Subscriber(sidecar.address, transport=transport) as engine:
        engine.load_into({"w": cut(storage)})
    expected = np.zeros(BASE.shape, np.uint16)
    cut(expected)[...] = contract.stochastic(cut(BASE), "w", tick=1)
    assert same(bits(storage), expected)


def test_reversed_broadcast_and_misaligned_arrays(sidecar):
    misaligned = np.frombuffer(b"\0" + BASE.tobytes(), np.float32, offset=1)
    tensors = {
        "reversed": BASE[::-1, :, ::-2],
        "broadcast": np.broadcast_to(BASE[0, 0], (50, 37)),
        "fortran": np.asfortranarray(BASE),
        "misaligned": misaligned,
    }
    publish(sidecar, tensors)
    targets = {name: np.zeros(t.shape, BF16)[::-1] for name, t in tensors.items()}
    with unstick.Subscriber(sidecar.address) as engine:
        engine.load_into(targets)
    for name, values in tensors.items():
        assert same(targets[name], contract.stochastic(values, name, tick=1)), name


def test_every_other_dtype_travels_byte_for_byte(sidecar, transport):
    names = [name for name in unstick._memory.DTYPE_NAMES.values() if hasattr(torch, name)]
    assert len(names) == 20
    pattern = (torch.arange(4120) % 2).to(torch.uint8)
    tensors = {name: pattern.clone().view(getattr(torch, name)) for name in names}
    publish(sidecar, tensors, keep=["float32"], transport=transport)
    targets = {name: torch.zeros_like(pattern).view(t.dtype) for name, t in tensors.items()}
    with unstick.Subscriber(sidecar.address, transport=transport) as engine:
        engine.load_into(targets)
    assert all(torch.equal(t.view(torch.uint8), pattern) for t in targets.values())


def test_nearest_equals_pytorchs_cast(sidecar):
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randint(0, 0x7F7F0000, (100_000,), generator=generator, dtype=torch.int32)
    patterns[::2] &= ~0x7FFF  # Ties and exact values.
    values = torch.cat([patterns.view(torch.float32), -patterns.view(torch.float32)])
    publish(sidecar, {"w": values}, mode="nearest")
    assert same(fetch(sidecar)["w"], bits(values.bfloat16()))


def test_parameters_are_filled_in_place_and_autograd_is_told(sidecar):
    publish(sidecar, torch.nn.Linear(4, 4).state_dict())
    model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    loss = model(torch.ones(1, 4, dtype=torch.bfloat16, requires_grad=True)).sum()
    with unstick.Subscriber(sidecar.address) as engine:
        engine.load_into(dict(model.named_parameters()))
    assert same(bits(model.weight), fetch(sidecar)["weight"])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError


def freed():
    tensor = torch.ones(8)[4:]
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: [1.0], "is a list"),
        (lambda: torch.ones(2, device="meta"), "is on meta"),
        (lambda: torch.ones(2).to_sparse(), "sparse"),
        (lambda: torch.ones(2, dtype=torch.complex64).conj(), "conjugated"),
        (lambda: torch.ones(2, dtype=torch.complex128), "dtype complex128"),
        (lambda: torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "no plain memory"),
        (freed, "storage freed"),
        (torch.nn.UninitializedParameter, "lazy"),
        (lambda: np.ones(2, ">f4"), "big-endian"),
        (lambda: np.array(["a"], object), "dtype object"),
        (lambda: np.ma.array([1.0], np.float32, mask=True), "masked"),
        (lambda: unstick.Shard(masters(2), (4,)), "either offset= or start="),
        (lambda: unstick.Shard(masters(2), (4,), offset=(-1,)), "whole number"),
    ],
)
def test_what_has_no_plain_memory_is_refused_by_name(sidecar, make, cause):
    with pytest.raises(unstick.RefusedError, match=cause) as refusal:
        publish(sidecar, {"w": make()})
    assert "tensor 'w'" in str(refusal.value)


def test_an_expanded_target_is_refused(sidecar):
    target = as_strided(np.zeros(1, BF16), (5,), (0,))
    with (
        unstick.Subscriber(sidecar.address) as engine,
        pytest.raises(unstick.RefusedError, match="expanded"),
    ):
        engine.load_into({"w": target})


def test_pytorch_is_optional(sidecar):
    program = (
        "import sys, numpy, unstick; "
        "unstick.Publisher(sys.argv[1]).publish({'w': numpy.ones(3, 'f4')}, 1); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, sidecar.address], check=True, timeout=60)
    assert sidecar.run_status()["current"]["version"] == 1


def test_digests_in_process_add_up_over_shards():
    values = contract.stochastic(BASE, "w")
    assert unstick.digest(values) == contract.digest(values.ravel())
    for axis in range(3):
        parts = [unstick.digest(chunk(values, rank, 3, axis)) for rank in range(3)]
        assert sum(parts) % 2**128 == unstick.digest(values)
    assert unstick.digest([chunk(values, r, 2) for r in (0, 1)]) == unstick.digest(values)


@pytest.mark.parametrize("first", [0, 2**32 - 5, 2**35 - 5])
def test_rounding_in_process_at_indices_past_32_bits(first):
    values, out = masters(3000), np.zeros(3000, BF16)
    shard = unstick.Shard(values, (2**36,), start=first)
    unstick.round_into(out, shard, name="module.w", step=9, seed=4, redraw_every=2)
    assert same(out, contract.stochastic(values, "w", seed=4, tick=4, first=first))


def test_rounding_in_process_refuses_what_it_would_get_wrong():
    values = masters(4, 4)
    for out, source, cause in [
        (np.zeros((4, 4), np.float16), values, "bfloat16"),
        (np.zeros((4, 3), BF16), values, "one shape"),
        (np.zeros((4, 4), BF16), values.T, "contiguous"),
        (values.ravel()[8:].view(BF16).reshape(4, 4), values, "overlaps"),
    ]:
        with pytest.raises(unstick.RefusedError, match=cause):
            unstick.round_into(out, source, name="w", step=0)
