"""The `unstick` command that pip installs. Outside the package, so as not to import gRPC."""

import os
import sys


def main() -> None:
    executable = os.path.join(os.path.dirname(__file__), "unstick/bin/unstick")
    try:
        os.execv(executable, sys.argv)
    except OSError as error:
        sys.exit(f"unstick: cannot run {executable}: {error.strerror}")
