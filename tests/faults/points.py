"""Named points: a process that reaches an armed one stops itself, as in fault_points.cc."""

import os
import signal
from pathlib import Path

from faults.sandbox import RUN


def folder_of(who):
    folder = RUN / "points" / who.replace("link", "sidecar")  # A link inherits its sidecar's.
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def reach(name):
    """For the points in the harness's own clients."""
    armed = f"{os.environ['FAULT_POINTS']}/{name}"
    try:
        os.rename(armed, f"{armed}@{os.getpid()}")
    except FileNotFoundError:
        return
    signal.raise_signal(signal.SIGSTOP)


class Trap:
    def __init__(self, who, name):
        self._file = folder_of(who) / name
        self._file.touch()

    def sprung(self):
        return not self._file.exists()

    def collect(self):
        """Disarms it. Returns the process that has reached it, if any."""
        self._file.unlink(missing_ok=True)
        for reached in self._file.parent.glob(f"{self._file.name}@*"):
            reached.unlink()
            return int(reached.name.split("@")[1])
        return None


def heap_of(who, pid):
    """The bytes that it has allocated and not freed, if it has the library."""
    link = folder_of(who) / f"heap@{pid}"
    return int(os.readlink(link)) if link.is_symlink() else None


def state_of(pid):
    """The kernel's letter for it: T is stopped, and Z is dead."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1][0]
    except OSError:
        return "Z"
