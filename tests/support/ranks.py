"""Trainer ranks and engines that hold their part of a checkpoint, in host memory or on a GPU."""

import numpy as np
from safetensors import safe_open

import unstick
from support import gpu as gpus
from support.weights import BF16, chunk


def whole(array):
    return unstick.Shard(array, array.shape, start=0)


def rows(rank, world_size):
    return Cut(rank, world_size, 0)


def columns(rank, world_size):
    return Cut(rank, world_size, -1)


class Cut:
    """Along an axis, or for None as a flat range."""

    def __init__(self, rank, world_size, axis):
        self.rank, self.world_size, self.axis = rank, world_size, axis

    def __call__(self, array):
        if self.axis is not None:
            return chunk(array, self.rank, self.world_size, self.axis % array.ndim)
        start, end = (array.size * r // self.world_size for r in (self.rank, self.rank + 1))
        return unstick.Shard(array.reshape(-1)[start:end], array.shape, start=start)


def _parts(path, cut):
    with safe_open(path, "numpy") as file:
        for name in file.offset_keys():
            yield name, cut(file.get_tensor(name))


def _holding(shard, data):
    return unstick.Shard(data, shard.shape, offset=shard.offset, start=shard.start)


class Trainer:
    def __init__(self, address, path, cut, gpu=None, **options):
        self.publisher = unstick.Publisher(address, **options)
        self.shards = {
            name: _holding(shard, gpus.place(shard.data.copy(), gpu))
            for name, shard in _parts(path, cut)
        }

    def close(self):
        self.publisher.close()

    def publish(self, step):
        return self.publisher.publish(self.shards, step)


class Engine:
    def __init__(self, address, path, cut, gpu=None, **options):
        self.subscriber = unstick.Subscriber(address, **options)
        self.cut = cut
        self.slices = {
            name: _holding(shard, gpus.place(np.zeros(shard.data.shape, BF16), gpu))
            for name, shard in _parts(path, cut)
        }

    def close(self):
        self.subscriber.close()

    def load(self, **options):
        return self.subscriber.load_into(self.slices, **options)

    def declare(self):
        self.subscriber.declare(self.slices)

    def load_part(self, name, version):
        return self.subscriber.load_part({name: self.slices[name]}, version=version)

    def report(self, version):
        self.subscriber.report(version=version, read_back=len(self.slices))

    def differences(self, path):
        """The names of its slices that are not those of a rounded checkpoint."""
        expected = dict(_parts(path, self.cut))
        assert expected.keys() == self.slices.keys()
        return [
            name
            for name, shard in self.slices.items()
            if gpus.read(shard.data).tobytes() != expected[name].data.tobytes()
        ]
