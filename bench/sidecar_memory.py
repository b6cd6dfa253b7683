"""A sidecar's peak memory beside its bound, with prompt subscribers and with stalled ones."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import unstick
from unstick._connection import Connection, Session
from unstick.v1 import model_pb2, weights_pb2

EXECUTABLE = Path(__file__).parents[1] / "build/bin/unstick"
MIB = 1 << 20
RANKS = 2
RING = 8 * MIB  # Four chunks of the default size.
BOOKKEEPING = 16 * MIB  # Threads, gRPC and the ledger's cache.


def smollm2_shapes(layers: int) -> dict[str, tuple[int, ...]]:
    layer = {"q": (576, 576), "k": (192, 576), "v": (192, 576), "o": (576, 576)}
    layer |= {"gate": (1536, 576), "up": (1536, 576), "down": (576, 1536)}
    shapes: dict[str, tuple[int, ...]] = {"embed": (49152, 576), "norm": (576,)}
    for i in range(layers):
        shapes |= {f"{i}.{name}": shape for name, shape in layer.items()}
        shapes |= {f"{i}.norm{n}": (576,) for n in (1, 2)}
    return shapes


def peak_bytes(pid: int) -> int:
    """The kernel's high-water mark of resident memory. The sidecar maps all its buffers."""
    return 1024 * int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def stall(address: str) -> Session[weights_pb2.SubscribeResponse]:
    """Leases the current version, and never acknowledges it."""
    session = Session(Connection(address, 3), "Subscribe", weights_pb2.SubscribeResponse)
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
    print(f"{RANKS} ranks each publish a full replica, for {steps} steps in each row.\n")
    print(f"{'subscribers':28}peak over idle   copies   bound")

    all_met = True
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        ranks = [
            stack.enter_context(unstick.Publisher(address, rank=r, world_size=RANKS, timeout=2))
            for r in range(RANKS)
        ]
        engines = [stack.enter_context(unstick.Subscriber(address)) for _ in range(2)]
        for label, copies in [("two prompt", 2), ("and one stalled at each step", 3)]:
            for step in range(steps):
                for publishing in [pool.submit(rank.publish, masters, step) for rank in ranks]:
                    publishing.result()
                for engine in engines:
                    engine.load_into(served)
                if copies == 3:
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
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        address = f"unix:{directory}/s"
        command = [str(EXECUTABLE), "serve", "--listen", address, "--state-dir", directory]
        environment = os.environ | {"SPDLOG_LEVEL": "err"}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as sidecar:
            try:
                unstick.Client(address).close()
                return 0 if measure(address, sidecar.pid, arguments.layers, arguments.steps) else 1
            finally:
                sidecar.terminate()


if __name__ == "__main__":
    sys.exit(main())
