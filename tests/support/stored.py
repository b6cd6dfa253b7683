"""A model whose served bits are known for each step, and the files that keep it."""

import glob
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import unstick
from support import contract
from support.scripted_engine import SHAPES
from support.sidecar import eventually
from support.weights import BF16, chunk, masters, same


def model(step):
    return {name: masters(*shape, seed=step) for name, shape in SHAPES.items()}


def served(step, seed=0):
    return {n: contract.stochastic(w, n, seed=seed, tick=step) for n, w in model(step).items()}


def publish_from(addresses, step, cut=None, **options):
    """One rank for each address. By default each has some columns of each tensor."""

    def one(rank):
        size = len(addresses)
        shards = {
            name: cut(w, rank) if cut else chunk(w, rank, size, w.ndim - 1)
            for name, w in model(step).items()
        }
        with unstick.Publisher(addresses[rank], rank=rank, world_size=size, **options) as trainer:
            return trainer.publish(shards, step)

    with ThreadPoolExecutor(len(addresses)) as pool:
        return max(pool.map(one, range(len(addresses))))


def loads(address, step, *, seed=0, run="default", timeout=60, **options):
    """Whether a load gives exactly that step's weights."""
    tensors = {name: np.zeros(shape, BF16) for name, shape in SHAPES.items()}
    with unstick.Subscriber(address, run=run) as subscriber:
        subscriber.load_into(tensors, timeout=timeout, **options)
    return all(same(tensors[name], bits) for name, bits in served(step, seed).items())


def refusal(address, **options):
    """Why a load fails, once the sidecars have read what they can."""

    def attempt():
        try:
            loads(address, 0, timeout=0, **options)
        except unstick.DeadlineError:
            return None
        except unstick.NotFoundError as error:
            return str(error)
        raise AssertionError("it was served")

    return eventually(attempt)


def files(folder, version="*"):
    # Path.glob raises if a folder vanishes.
    names = glob.glob(f"*/*/part-*/version-{version}.weights", root_dir=folder)
    return sorted(folder / name for name in names)


def versions_in(folder):
    return sorted(int(path.stem.split("-")[1]) for path in files(folder))
