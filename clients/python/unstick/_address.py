"""Where to find a sidecar. The rules are those of the command line."""

import os
import re
import stat
from pathlib import Path

from unstick.errors import RefusedError

_TCP = re.compile(r"([\w.-]+|\[[\w.:-]+\]):(\d{1,5})", re.ASCII)
_LONGEST_PATH = 104


def resolve(address: str | None) -> str:
    """HOST:PORT, or unix:PATH with an absolute path."""
    address = address or os.environ.get("UNSTICK_ADDRESS") or _default()
    if isinstance(address, str) and address.startswith("unix:") and address != "unix:":
        path = os.path.abspath(address.removeprefix("unix:"))
        if len(os.fsencode(path)) > _LONGEST_PATH:
            raise RefusedError(f"the socket path {path!r} is longer than {_LONGEST_PATH} bytes")
        return f"unix:{path}"
    match = isinstance(address, str) and _TCP.fullmatch(address)
    if not match or int(match[2]) > 65535:
        raise RefusedError(f"{address!r} is not an address: use HOST:PORT or unix:PATH")
    return address


def _default() -> str:
    directory = Path(os.environ.get("UNSTICK_RUNTIME_DIR") or f"/tmp/unstick-{os.geteuid()}")
    if os.path.lexists(directory):
        info = directory.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o022:
            raise RefusedError(
                f"{directory} is not a directory that only you can write to: "
                "set UNSTICK_RUNTIME_DIR to one that is"
            )
    return f"unix:{directory / 'sidecar.sock'}"
