"""A sidecar's peak memory beside its bound, with prompt subscribers and with stalled ones."""

import argparse
import contextlib
import math
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

import unstick
from harness import MIB, peak_bytes, sidecar, smollm2_shapes
from unstick._connection import Connection, Session
from unstick.v1 import model_pb2, weights_pb2

RANKS = 2
RING = 32 * MIB  # Four chunks of the default size.
BUDGET_COPIES = 4  # Stalled subscribers get further buffers until the budget is full.
BOOKKEEPING = 16 * MIB  # Threads, gRPC and the ledger's cache.


def stall(address: str) -> Session[weights_pb2.SubscribeResponse]:
    """Leases the current version, and never acknowledges it."""
    session = Session(Connection(address, 3), "Subscribe", weights_pb2.SubscribeResponse, None)
    opening = weights_pb2.Open(world_size=1, transport=model_pb2.TRANSPORT_SHARED)
    session.send(weights_pb2.SubscribeRequest(open=opening))
    load = weights_pb2.Load(whole_model=weights_pb2.WholeModel(), lease_seconds=3600)
    session.send(weights_pb2.SubscribeRequest(load=load))
    if not [session.receive(30) for _ in range(3)][-1].HasField("batch"):
        sys.exit("the stalled subscriber got no lease")
    return session


def measure(address: str, pid: int, layers: int, steps: int) -> bool:
    idle = peak_bytes(pid)
    masters = {name: torch.randn(shape) * 0.02 for name, shape in smollm2_shapes(layers).items()}
    served = {name: tensor.bfloat16() for name, tensor in masters.items()}
    copy = sum(tensor.nbytes for tensor in served.values())
    print(f"One bf16 copy is {copy / MIB:.1f} MiB; the idle sidecar takes {idle / MIB:.1f} MiB.")
    print(f"{RANKS} ranks each publish a full replica, for {steps} steps in each row.")
    print(f"The budget has room for {BUDGET_COPIES} copies and the ranks' rings.\n")
    print(f"{'subscribers':28}peak over idle   copies   bound")

    all_met = True
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        ranks = [
            stack.enter_context(unstick.Publisher(address, rank=r, world_size=RANKS, timeout=2))
            for r in range(RANKS)
        ]
        engines = [stack.enter_context(unstick.Subscriber(address)) for _ in range(2)]
        for label, copies in [("two prompt", 2), ("and one stalled at each step", BUDGET_COPIES)]:
            for step in range(steps):
                for publishing in [pool.submit(rank.publish, masters, step) for rank in ranks]:
                    publishing.result()
                for engine in engines:
                    engine.load_into(served)
                if copies == BUDGET_COPIES:
                    stack.callback(stall(address).close, wait=False)
            peak, bound = peak_bytes(pid) - idle, copies * copy + RANKS * RING + BOOKKEEPING
            all_met &= peak <= bound
            verdict = "met" if peak <= bound else "MISSED"
            figures = f"{peak / MIB:10.1f} MiB   {peak / copy:6.2f}   {bound / MIB:.1f} MiB"
            print(f"{label:28}{figures} {verdict}")
    return all_met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30, help="30 is SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=10)
    arguments = parser.parse_args()
    copy = 2 * sum(map(math.prod, smollm2_shapes(arguments.layers).values()))
    budget = (BUDGET_COPIES * copy + RANKS * RING) // MIB + 2  # Buffers are padded a little.
    with sidecar("--memory-budget", f"{budget}MiB") as (address, pid):
        return 0 if measure(address, pid, arguments.layers, arguments.steps) else 1


if __name__ == "__main__":
    sys.exit(main())
