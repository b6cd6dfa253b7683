"""The `unstick` command that pip installs. Outside the package, so as not to import gRPC."""

import importlib.util
import os
import sys
from collections.abc import Mapping


def with_nccl(variables: Mapping[str, str]) -> dict[str, str]:
    """Tells sidecars of the NCCL that came with PyTorch, where no loader would look."""
    nvidia = importlib.util.find_spec("nvidia")
    for folder in (nvidia and nvidia.submodule_search_locations) or ():
        if os.path.exists(library := os.path.join(folder, "nccl/lib/libnccl.so.2")):
            return {**variables, "UNSTICK_NCCL_OF_PYTHON": library}
    return dict(variables)


def main() -> None:
    executable = os.path.join(os.path.dirname(__file__), "unstick/bin/unstick")
    try:
        os.execve(executable, sys.argv, with_nccl(os.environ))
    except OSError as error:
        sys.exit(f"unstick: cannot run {executable}: {error.strerror}")
