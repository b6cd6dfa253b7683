"""Seeded weights, and short ways to cut, publish and fetch them."""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

import unstick

BF16 = ml_dtypes.bfloat16


def masters(*shape, seed=0):
    return np.array(np.random.default_rng([seed, *shape]).normal(0, 0.02, shape), np.float32)


def chunk(array, rank, world_size, axis=0):
    """A shard as torch.chunk and FSDP2 cut them: the last ones are short or empty."""
    size = -(-array.shape[axis] // world_size)
    start = min(rank * size, array.shape[axis])
    offset = [start if d == axis else 0 for d in range(array.ndim)]
    data = array[(slice(None),) * axis + (slice(start, start + size),)]
    return unstick.Shard(data, array.shape, offset=offset)


def publish(sidecar, tensors, step=1, **options):
    with unstick.Publisher(sidecar.address, **options) as publisher:
        return publisher.publish(tensors, step)


def publish_together(sidecar, per_rank, step=1, **options):
    """Each rank's version, or its error."""

    def one(rank):
        try:
            return publish(
                sidecar, per_rank[rank], step, rank=rank, world_size=len(per_rank), **options
            )
        except unstick.UnstickError as error:
            return error

    with ThreadPoolExecutor(len(per_rank)) as pool:
        return list(pool.map(one, range(len(per_rank))))


def fetch(sidecar, run="default", **options):
    """The current version's tensors under all their names, with bf16 as uint16."""
    with unstick.Client(sidecar.address, run=run) as client:
        tensors = {
            name: np.zeros(tensor.shape, tensor.served_dtype)
            for tensor in client.manifest()
            for name in (tensor.name, *tensor.aliases)
        }
    with unstick.Subscriber(sidecar.address, run=run, **options) as subscriber:
        subscriber.load_into(tensors, timeout=0)
    return {n: t.view(np.uint16) if t.dtype == BF16 else t for n, t in tensors.items()}


def same(a, b):
    return a.shape == b.shape and a.tobytes() == b.tobytes()
