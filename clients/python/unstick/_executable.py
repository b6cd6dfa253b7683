"""Finds the `unstick` executable."""

import os
import shutil
import sys
from pathlib import Path

from unstick.errors import UnavailableError

_PACKAGED = Path(__file__).parent / "bin/unstick"  # In a checkout, `make` links it.


def find_executable() -> str:
    if _PACKAGED.exists():
        return str(_PACKAGED)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if found := shutil.which("unstick", path=path):
        return found
    raise UnavailableError(
        f"there is no `unstick` beside {sys.executable} or on PATH to start sidecars with: "
        "put it there, or pass the address= of running ones"
    )
