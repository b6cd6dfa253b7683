"""What the benchmarks of a sidecar share: a model's shapes, and the process."""

import argparse
import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import unstick

ROOT = Path(__file__).parents[1]
EXECUTABLE = ROOT / "build/bin/unstick"
MIB = 1 << 20


def support(name: str) -> ModuleType:
    """A module of tests/support, which has no annotations for mypy to follow."""
    if str(ROOT / "tests") not in sys.path:
        sys.path.append(str(ROOT / "tests"))
    return importlib.import_module(f"support.{name}")


def positive(text: str) -> int:
    """For a flag."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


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


@contextlib.contextmanager
def sidecar(*flags: str) -> Iterator[tuple[str, int]]:
    """Its address and its process id."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        address = f"unix:{directory}/s"
        command = [str(EXECUTABLE), "serve", "--listen", address, "--state-dir", directory, *flags]
        environment = os.environ | {"SPDLOG_LEVEL": "err"}
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as process:
            try:
                unstick.Client(address).close()
                yield address, process.pid
            finally:
                process.terminate()
