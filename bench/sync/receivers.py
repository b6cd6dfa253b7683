"""The receiving processes. Each has one set of targets, which all contenders fill."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Concatenate, ParamSpec

import torch

from .case import Case, enter, finish
from .weights import Weights

P = ParamSpec("P")


@dataclass(eq=False)
class Receiver:
    rank: int  # The trainer's is 0.
    case: Case
    targets: Weights


class Receivers:
    def __init__(self, pipes: list[Connection]) -> None:
        self._pipes = pipes

    def begin(
        self, work: Callable[Concatenate[Receiver, P], object], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Has each call `work`, after what it was given before."""
        for pipe in self._pipes:
            pipe.send((work, args, kwargs))

    def wait(self) -> list[Any]:
        """Their answers to the oldest `begin` that has not been waited for."""
        return [pipe.recv() for pipe in self._pipes]


def _serve(pipe: Connection, rank: int, case: Case) -> None:
    device = case.receiver_device
    enter(device)
    torch.set_num_threads(1)
    targets = {
        name: torch.zeros(shape, dtype=torch.bfloat16, device=device)
        for name, shape in case.shapes.items()
    }
    receiver = Receiver(rank, case, targets)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            work, args, kwargs = pipe.recv()
            answer = work(receiver, *args, **kwargs)
            finish(device)
            pipe.send(answer)


@contextlib.contextmanager
def started(case: Case) -> Iterator[Receivers]:
    # The server imports PyTorch once for all cases, and has no threads or CUDA state to inherit.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with contextlib.ExitStack() as stack:
        pipes: list[Connection] = []
        for rank in range(1, case.receivers + 1):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, rank, case))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(stack.enter_context(ours))
        yield Receivers(pipes)
