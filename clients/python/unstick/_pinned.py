"""Host memory may be one end of a non-blocking copy that PyTorch has only queued."""

import sys
import time

from unstick.errors import DeadlineError

_POLL_SECONDS = 1e-4


def await_pytorch(timeout: float) -> None:
    """Waits for the current stream of each GPU that this process uses."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return
    deadline = time.monotonic() + timeout
    for gpu in range(torch.cuda.device_count()):
        if not torch._C._cuda_hasPrimaryContext(gpu):  # An event would make one.
            continue
        event = torch.cuda.current_stream(gpu).record_event()
        while not event.query():
            if time.monotonic() >= deadline:
                raise DeadlineError(f"waited {timeout:g} s for PyTorch's stream on cuda:{gpu}")
            time.sleep(_POLL_SECONDS)
