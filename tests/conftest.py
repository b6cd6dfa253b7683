import contextlib
import gc
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import pytest

from support import gpu
from support.access import Secrets
from support.remote import Remote, Threaded
from support.sidecar import Sidecar

# A shell has its background jobs ignore Ctrl-C, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

_SETTING = re.compile("UNSTICK_(?!TEST_|CUDA_DRIVER).*")


def pytest_collection_finish(session):
    # A full collection of all that was imported would stall the clients and scripted engines in
    # this process for long enough to miss their deadlines.
    gc.freeze()
    # PyTorch's threads spin while they wait for each other, on cores that other workers need.
    if hasattr(session.config, "workerinput") and "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(1)


@pytest.fixture
def short_path():
    """Unlike tmp_path, it leaves room in a Unix socket's name."""
    with tempfile.TemporaryDirectory(prefix="unstick-test-", dir="/tmp") as path:
        yield Path(path)


@pytest.fixture(autouse=True)
def _no_real_sidecar(monkeypatch, short_path):
    """Keeps every default away from a sidecar that the developer may be running."""
    for name in ["TORCHELASTIC_RUN_ID", *filter(_SETTING.fullmatch, os.environ)]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UNSTICK_RUNTIME_DIR", str(short_path / "runtime"))
    monkeypatch.setenv("XDG_STATE_HOME", str(short_path / "state"))


@pytest.fixture
def serve(short_path):
    with contextlib.ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(
            Sidecar(Path(tempfile.mkdtemp(dir=short_path)), *flags, **options)
        )


@pytest.fixture
def sidecar(serve):
    """Its chunks are small, so that small tensors span several."""
    return serve("--chunk-size", "4096")


@pytest.fixture
def log(capfd):
    """log() is all that the servers have said. Polling readouterr() could lose a line.

    They write it on a thread of its own, so wait for a line with `eventually`.
    """
    return Path("/proc/self/fd/2").read_text


@pytest.fixture
def secrets(tmp_path_factory):
    return Secrets(tmp_path_factory.mktemp("secrets"))


@pytest.fixture(params=["shared", "stream"])
def transport(request):
    return request.param


@pytest.fixture
def spawn():
    """spawn(unstick.Publisher, ...) builds the object in a process of its own."""
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(Remote(*args, **kwargs))


@pytest.fixture
def threaded(serve):
    """Like `spawn` and far quicker, for an object that is never killed or stopped.

    It depends on `serve`, so that the objects close before the sidecars are stopped.
    """
    with contextlib.ExitStack() as stack:
        yield lambda *args, **kwargs: stack.enter_context(Threaded(*args, **kwargs))


@pytest.fixture
def double(monkeypatch, short_path):
    """Puts the double in the place of CUDA and NCCL, here and in new processes."""
    with contextlib.closing(gpu.Double(monkeypatch, short_path / "faults")) as made:
        yield made
