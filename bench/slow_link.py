"""A streamed load of SmolLM2-135M's shapes over a slow link, with and without deltas."""

import argparse
import contextlib
import socket
import statistics
import threading
import time
from collections.abc import Iterator

import torch

import unstick
from harness import MIB, sidecar, smollm2_shapes


def _carry(source: socket.socket, target: socket.socket, bytes_per_second: float) -> None:
    free_at = 0.0
    with contextlib.suppress(OSError):
        while data := source.recv(MIB):
            # A little credit makes up for sleeps that overshoot.
            free_at = max(free_at, time.monotonic() - 0.002) + len(data) / bytes_per_second
            time.sleep(max(0, free_at - time.monotonic()))
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def throttled(address: str, bytes_per_second: float) -> Iterator[str]:
    """Another address of the sidecar, for one connection."""
    path = address.removeprefix("unix:")
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as far:
        listener.bind(f"{path}-{listener.fileno()}")
        listener.listen()

        def serve() -> None:
            with listener.accept()[0] as near:
                far.connect(path)
                threading.Thread(target=_carry, args=(near, far, 1e12), daemon=True).start()
                _carry(far, near, bytes_per_second)

        threading.Thread(target=serve, daemon=True).start()
        yield f"unix:{listener.getsockname()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30, help="30 is SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--gigabits", type=float, default=1, help="the link's speed")
    arguments = parser.parse_args()
    shapes = smollm2_shapes(arguments.layers)
    masters = {name: torch.randn(shape) * 0.02 for name, shape in shapes.items()}
    steps = {name: 3e-7 * torch.randn(shape).sign() for name, shape in shapes.items()}
    choices: tuple[unstick.Deltas, ...] = ("never", "auto")
    targets = [{name: w.bfloat16() for name, w in masters.items()} for _ in choices]
    seconds: list[list[float]] = [[] for _ in choices]
    with contextlib.ExitStack() as stack:
        address, _ = stack.enter_context(sidecar())
        publisher = stack.enter_context(unstick.Publisher(address))
        subscribers = []
        for choice in choices:
            slow = stack.enter_context(throttled(address, arguments.gigabits * 1e9 / 8))
            subscriber = unstick.Subscriber(slow, name=choice, transport="stream", deltas=choice)
            subscribers.append(stack.enter_context(subscriber))
        for step in range(1 + arguments.rounds):
            for name, weights in masters.items():
                weights += steps[name]
            publisher.publish(masters, step)
            for subscriber, target, times in zip(subscribers, targets, seconds, strict=True):
                start = time.perf_counter()
                subscriber.load_into(target)
                times.append(time.perf_counter() - start)
        with unstick.Client(address) as client:
            streamed = {one.name: one.bytes_streamed for one in client.status().subscribers}
    print(f"A load over {arguments.gigabits:g} Gbit/s:")
    for choice, times in zip(choices, seconds, strict=True):
        median = statistics.median(times[1:])
        print(f"deltas {choice:6}{streamed[choice] / MIB:7.1f} MiB{median:7.2f} s")


if __name__ == "__main__":
    main()
