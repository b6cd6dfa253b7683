"""The job under test: its model, who holds which part, who runs where, and its deadlines."""

import numpy as np
import xxhash

from support.ranks import Cut, whole

SEED = 3
# A shard of masters spans two chunks, and half a shard of weights three buckets, so a relay is
# passing one piece on while others are on their way. `frozen` never changes, so loads skip it.
SHAPES = {"embed": (263, 64), "experts": (3, 7, 31), "router": (4, 8), "frozen": (4, 4)}
KEPT = ("router", "frozen")
VISITED = "experts"  # All that the runs which come and go have.
CHUNK = 32768
BUCKET = 4096

# In seconds.
PEER_TIMEOUT = 1
TIMEOUT = 2
CONNECT_TIMEOUT = 1
LEASE = 2.5
ENGINE_TIMEOUT = 3
SPARE_BUFFERS_LAST = 30

# Sidecars a and b hold shards, and the others only receive. Hosts b, c and d want the whole model.
HOST_OF = {
    "coordinator": "head",
    "sidecar-a": "a",
    "sidecar-b": "b",
    "sidecar-c": "c",
    "sidecar-d": "d",
    "sidecar-e": "d",
    "link-a": "a",
    "link-b": "b",
    "link-c": "c",
    "link-d": "d",
    "link-e": "d",
    "trainer-0": "a",
    "trainer-1": "b",
    "subscriber-0": "a",
    "subscriber-1": "c",  # It streams deltas from b, over the network.
    "subscriber-2": "d",
    "subscriber-3": "d",
    "engine-0": "b",
    "engine-1": "c",
}

# Where each of those that load gets its weights.
SIDECAR_OF = {
    "subscriber-0": "sidecar-a",
    "subscriber-1": "sidecar-b",
    "subscriber-2": "sidecar-d",
    "subscriber-3": "sidecar-e",
    "engine-0": "sidecar-b",
    "engine-1": "sidecar-c",
}
HOLDERS = ("sidecar-a", "sidecar-b")
NEIGHBOURS = ("sidecar-d", "sidecar-e")
STREAMING = "sidecar-a"  # It stores nothing that it receives.

# For each rank of those that load.
CUTS = {
    "subscriber-0": [Cut(1, 2, -1)],
    "subscriber-1": [whole],
    "subscriber-2": [whole],
    "subscriber-3": [whole],
    "engine-0": [Cut(0, 2, -1), Cut(1, 2, -1)],
    "engine-1": [whole],
    "probe": [whole],
}

_START = {
    name: np.random.default_rng(shape).normal(0, 0.02, shape).astype(np.float32)
    for name, shape in SHAPES.items()
}


def role_of(who):
    return who.split("-")[0]


def named(role):
    return [who for who in HOST_OF if role_of(who) == role]


def loading_from(sidecar):
    return [who for who, theirs in SIDECAR_OF.items() if theirs == sidecar]


def masters(launch, step):
    """Launches differ at the same step, so that a mix of two shows."""
    moved = np.float32(1e-3 * launch + 1e-5 * step)
    return {name: start if name == "frozen" else start + moved for name, start in _START.items()}


def trainer_cut(launch, rank):
    """Each launch shards anew: by rows, by columns, flat, or as replicas."""
    return [Cut(rank, 2, 0), Cut(rank, 2, -1), Cut(rank, 2, None), whole][launch % 4]


def cut_up(tensors, cuts):
    return [{name: cut(tensor) for name, tensor in tensors.items()} for cut in cuts]


def fingerprint(arrays):
    """It owes nothing to the product's digests."""
    return xxhash.xxh3_64_hexdigest(b"".join(array.tobytes() for array in arrays))


def bits_of(ranks):
    return fingerprint(shard.data for shards in ranks for shard in shards.values())
