"""Publishes from one node of a running Ray cluster, and loads on each: python example.py"""

import ml_dtypes
import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import unstick
from unstick.integrations.ray import Sidecars


def publish(address: str) -> int:
    masters = {"w": np.random.default_rng(0).normal(0, 0.02, (512, 512)).astype(np.float32)}
    with unstick.Publisher(address) as publisher:
        return publisher.publish(masters, step=1).number


def load(address: str) -> str:
    name = ray.util.get_node_ip_address()
    served = {"w": np.zeros((512, 512), ml_dtypes.bfloat16)}
    with unstick.Subscriber(address, name=name) as subscriber:
        return f"{name} holds version {subscriber.load_into(served).number}"


def sync(sidecars: Sidecars) -> None:
    places = [NodeAffinitySchedulingStrategy(node, soft=False) for node in sidecars.nodes]
    on_each = [{"scheduling_strategy": place, "num_cpus": 0} for place in places]
    ray.get(ray.remote(publish).options(**on_each[0]).remote(sidecars.address))
    loads = [ray.remote(load).options(**on).remote(sidecars.address) for on in on_each]
    print(*ray.get(loads), sep="\n")


if __name__ == "__main__":
    ray.init()
    with Sidecars() as sidecars:
        sync(sidecars)
