"""Checks on one rank of a job, which take `unstick round` of the gathered masters as the truth."""

import re
import tempfile
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import unstick
from support import toy
from support.sidecar import succeeds


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def barrier():
    if dist.is_initialized():
        dist.barrier()


def on_first_rank(action):
    barrier()
    if rank() == 0:
        action()
    barrier()


def plain_name(name):
    return re.sub(r"(\w*module|_orig_mod)\.", "", name)


def gathered(model):
    """The masters and buffers, whole."""
    return {plain_name(name): toy.whole(value) for name, value in model.state_dict().items()}


def gradients(model):
    found = {}
    for prefix, module in model.named_modules():
        if isinstance(module, FullyShardedDataParallel):
            found |= _flat_gradients(f"{prefix}.".lstrip("."), module._handle.flat_param)
    return found or {plain_name(n): toy.whole(p.grad) for n, p in model.named_parameters()}


def _flat_gradients(prefix, flat):
    """FSDP1 itself gathers gradients only with use_orig_params, and without offload."""
    shards = [torch.empty_like(flat.grad) for _ in range(dist.get_world_size())]
    dist.all_gather(shards, flat.grad)
    sizes = flat._numels_with_padding
    parts = torch.cat(shards)[: sum(sizes)].split(sizes)
    parts = [part for part, pads in zip(parts, flat._is_padding_mask, strict=True) if not pads]
    return {
        plain_name(prefix + name): part.view(shape)
        for name, shape, part in zip(flat._fqns, flat._shapes, parts, strict=True)
    }


def rounded(masters, step, *flags, ties=(toy.TIE,), keep=("*.shift",)):
    ties = [sorted(tie) for tie in ties]
    flags += tuple(word for tie in ties for word in ("--tie", "=".join(tie)))
    flags += tuple(word for pattern in keep for word in ("--keep", pattern))
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "masters.safetensors"), Path(folder, "out.safetensors")
        safetensors.torch.save_file(masters, source)
        succeeds("round", source, out, "--step", step, *flags)
        served = safetensors.torch.load(out.read_bytes())
    return served | {alias: served[name] for alias, name in ties}


def values_of(served):
    """What a forward pass should have of fp8 tensors and their scales."""
    scales = {
        n.removesuffix("_scale_inv"): t for n, t in served.items() if n.endswith("_scale_inv")
    }
    return {
        name: (t.float() * scales[name].unique()).bfloat16() if name in scales else t
        for name, t in served.items()
        if not name.endswith("_scale_inv")
    }


def same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and torch.equal(
        a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8)
    )


def assert_same(found, expected):
    assert found.keys() == expected.keys(), found.keys() ^ expected.keys()
    wrong = [name for name in expected if not same(found[name], expected[name])]
    assert not wrong, f"{wrong} differ"


def assert_seen(expected):
    """Of all that the toy has computed with since the last call."""
    seen, toy.seen[:] = toy.seen[:], []
    assert {name for name, _ in seen} == expected.keys() - {"count"}
    wrong = {name for name, weight in seen if not same(weight, expected[name])}
    assert not wrong, f"the model computed with other bits in {sorted(wrong)}"


def assert_computes_with(model, expected):
    toy.seen.clear()
    with torch.no_grad():
        model(toy.batch())
    assert_seen(expected)


def served(address, run="default", **options):
    """What an engine gets."""
    with unstick.Client(address, run=run) as client:
        tensors = {
            name: torch.zeros(tensor.shape, dtype=getattr(torch, tensor.served_dtype))
            for tensor in client.manifest()
            for name in (tensor.name, *tensor.aliases)
        }
    with unstick.Subscriber(address, run=run) as subscriber:
        subscriber.load_into(tensors, timeout=0, **options)
    return tensors


def published_steps(address, run="default"):
    with unstick.Client(address, run=run) as client:
        return [version.step for version in client.versions()]


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-2)


def train(model, optimizer, *key):
    """One step. All ranks get the same batch, so that the world size plays no part."""
    model(toy.batch(*key)).backward()
    optimizer.step()
    optimizer.zero_grad()
