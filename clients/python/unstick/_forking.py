"""What a forked child may do with gRPC, whose threads stay behind in the parent.

gRPC makes itself anew in a child only if it was idle at the fork. Otherwise the child hangs or
aborts, and a Publisher's or Subscriber's stream is never idle.
"""

import contextlib
import functools
import os
from collections.abc import Iterator

import grpc

from unstick.errors import UnstickError

# Or gRPC says at each fork, as of a data loader's workers, that it was not idle.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")

_ADVICE = 'start the process with multiprocessing\'s "spawn" or "forkserver", or fork it earlier'

_under_way: set[object] = set()
_forked_while_busy = False


@contextlib.contextmanager
def calling() -> Iterator[None]:
    _under_way.add(call := object())
    try:
        yield
    finally:
        _under_way.discard(call)


@functools.cache
def keep_grpc_running() -> object:
    """After its last object gRPC shuts down on another thread, and a fork meanwhile hangs for ever.

    So this one stays. A channel would do too, but its polling thread can abort a forked child.
    """
    return grpc.insecure_server_credentials()


def check_can_connect() -> None:
    if _forked_while_busy:
        raise UnstickError(
            "this process was forked while its parent had a Publisher, a Subscriber or a call "
            f"open, and gRPC does not survive that: {_ADVICE}"
        )


class OwningProcess:
    """The process that made an object."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_another(self) -> bool:
        return os.getpid() != self._pid

    def check(self, what: str) -> None:
        if self.is_another:
            raise UnstickError(
                f"this {what} belongs to the process that this one was forked from: make a new "
                f"one here, and {_ADVICE}"
            )


def _after_fork() -> None:
    global _forked_while_busy
    _forked_while_busy |= bool(_under_way)


os.register_at_fork(after_in_child=_after_fork)
