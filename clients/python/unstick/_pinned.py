"""Waits for work that PyTorch has only queued, such as a non-blocking copy to host memory."""

import sys
import threading
import time
from typing import Any

from unstick.errors import DeadlineError

_POLL_SECONDS = 1e-4

Events = dict[int, Any]
"""A CUDA event for each GPU."""


class _ThreadState(threading.local):
    handed_over: Events | None = None
    """Set in a thread that works for another: where that one's streams stood when it began."""


this_thread = _ThreadState()


def queued_so_far() -> Events:
    """On the current stream of each GPU that this process uses."""
    torch = sys.modules.get("torch")
    if this_thread.handed_over is not None:
        return this_thread.handed_over
    if torch is None or not torch.cuda.is_initialized():
        return {}
    return {
        gpu: torch.cuda.current_stream(gpu).record_event()
        for gpu in range(torch.cuda.device_count())
        if torch._C._cuda_hasPrimaryContext(gpu)  # An event would make one.
    }


def await_pytorch(timeout: float) -> None:
    deadline = time.monotonic() + timeout
    for gpu, event in queued_so_far().items():
        while not event.query():
            if time.monotonic() >= deadline:
                raise DeadlineError(f"waited {timeout:g} s for PyTorch's stream on cuda:{gpu}")
            time.sleep(_POLL_SECONDS)
