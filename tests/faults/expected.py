"""What each step should give, by tests/support/contract.py and with none of the product."""

import functools

import numpy as np

from faults import workload
from support import contract

_LANES = np.array([contract.lane_weight(j) for j in range(1024)], np.uint64)


@functools.lru_cache(maxsize=256)
def _served(launch, step):
    return {
        name: tensor
        if name in workload.KEPT
        else contract.stochastic(tensor, name, seed=workload.SEED, tick=step)
        for name, tensor in workload.masters(launch, step).items()
    }


def digest_of(tensor):
    """`contract.digest`, with a block of 16-bit elements at a time."""
    if tensor.itemsize == 4:
        return contract.digest(tensor.view(np.uint32).ravel())
    values = tensor.ravel().astype(np.uint64) + np.uint64(1)
    blocks = np.split(values, range(1024, values.size, 1024))
    sums = (int(block @ _LANES[: block.size]) for block in blocks)
    return sum(total * contract.block_weight(b) for b, total in enumerate(sums)) % 2**128


@functools.cache
def outcome(launch, step):
    """The model's digest, and the bits of each of those that load."""
    served = _served(launch, step)
    digest = contract.model_digest(
        {
            name: ("float32" if name in workload.KEPT else "bfloat16", t.shape, digest_of(t))
            for name, t in served.items()
        }
    )
    cuts = workload.CUTS.items()
    return digest, {who: workload.bits_of(workload.cut_up(served, cut)) for who, cut in cuts}


def master_bits(launch, step, who):
    cut = workload.trainer_cut(launch, workload.named("trainer").index(who))
    return workload.bits_of(workload.cut_up(workload.masters(launch, step), [cut]))


def blank_bits(who):
    """An engine's own checkpoint, before its first load."""
    blank = {name: np.zeros_like(tensor) for name, tensor in _served(0, 0).items()}
    return workload.bits_of(workload.cut_up(blank, workload.CUTS[who]))


def weight_bytes():
    return sum(tensor.nbytes for tensor in _served(0, 0).values())


def visited_bits(step):
    return workload.fingerprint([_served(0, step)[workload.VISITED]])
