"""Where to find a sidecar. The rules are those of the command line."""

import contextlib
import hashlib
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


def dialable(address: str) -> str:
    """gRPC takes a comma for the start of another address, however it is escaped.

    So a socket whose path has one is reached through a link, beside the default sockets.
    """
    path = address.removeprefix("unix:")
    if "," not in path:
        return address
    directory = _runtime_directory().absolute()
    if "," in str(directory):
        directory = _usual_directory()
    link = directory / f"{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}.link"
    try:
        directory.mkdir(0o700, exist_ok=True)
        _check_private(directory)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(path)
    except OSError as error:
        raise RefusedError(
            f"the socket path {path!r} has a comma, so it is reached through a link, and {link} "
            f"cannot be made: {error.strerror}"
        ) from None
    return resolve(f"unix:{link}")


def _default() -> str:
    _check_private(directory := _runtime_directory())
    return f"unix:{directory / 'sidecar.sock'}"


def _usual_directory() -> Path:
    return Path(f"/tmp/unstick-{os.geteuid()}")


def _runtime_directory() -> Path:
    return Path(os.environ.get("UNSTICK_RUNTIME_DIR") or _usual_directory())


def _check_private(directory: Path) -> None:
    if os.path.lexists(directory):
        info = directory.lstat()
        if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.geteuid() or info.st_mode & 0o022:
            raise RefusedError(
                f"{directory} is not a directory that only you can write to: "
                "set UNSTICK_RUNTIME_DIR to one that is"
            )
