"""What each further subscriber costs the services."""

import contextlib

import numpy as np

import unstick
from support.sidecar import eventually
from support.weights import BF16, masters, publish

MIB = 1 << 20


def test_a_further_subscriber_of_one_tensor_costs_little_in_a_model_of_many(serve):
    coordinator = serve(command="coordinator")
    holder, member = (serve("--join", coordinator.address) for _ in range(2))
    many = np.zeros((50_000, 4), np.float32)
    publish(holder, {f"layers.{i}.weight": row for i, row in enumerate(many)}, 1)

    with contextlib.ExitStack() as stack:

        def resident_with(more):
            for i in more:
                subscriber = stack.enter_context(unstick.Subscriber(member.address))
                subscriber.load_into({f"layers.{i}.weight": np.zeros(4, BF16)})
            return np.array([one.memory("VmRSS") for one in (coordinator, member)])

        before, after = resident_with(range(4)), resident_with(range(4, 36))
    assert max(after - before) < 32 * MIB


def test_idle_streaming_subscribers_give_their_staging_back(serve):
    sidecar = serve("--memory-budget", "256MiB")
    publish(sidecar, {"w": masters(8 * MIB)}, 1)
    out = {"w": np.zeros(8 * MIB, BF16)}

    def staging():
        return sidecar.json("status")["sidecar"]["staging_used"]

    with contextlib.ExitStack() as stack:
        for _ in range(32):
            subscriber = unstick.Subscriber(sidecar.address, transport="stream")
            stack.enter_context(subscriber).load_into(out)
            assert staging() <= 256 * MIB - 16 * MIB
        eventually(lambda: staging() == 0)
        eventually(lambda: sidecar.memory("VmRSS") < 256 * MIB)
