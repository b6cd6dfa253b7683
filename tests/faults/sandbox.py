"""Namespaces of the harness's own, for processes, mounts and the network.

It can signal and reach nothing outside them, and the kernel removes all that is inside when it
ends, however it ends.
"""

import errno
import os
import subprocess
from pathlib import Path

RUN = Path("/run")  # A private tmpfs lies over it.

_ENTER = [
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--map-root-user", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"),
    # The shell stays as the first process, and reaps the links of killed sidecars.
    *("sh", "-c", f'mount -t tmpfs tmpfs {RUN} && "$@"; exit $?', "sh"),
]


def obstacle():
    """Why there can be no sandbox here, if so."""
    inner = ["unshare", "--net", "--map-root-user", "ip", "link", "add", "s", "type", "bridge"]
    try:
        probe = subprocess.run([*_ENTER, *inner], capture_output=True, text=True)
    except FileNotFoundError as error:
        return str(error)
    return (probe.stderr.strip() or "it failed") if probe.returncode else None


def start(command):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("UNSTICK_") or name == "UNSTICK_TEST_EXECUTABLE"
    }
    # The harness forks its clients, so it must have no threads.
    environment |= {"OPENBLAS_NUM_THREADS": "1", "UNSTICK_RUNTIME_DIR": str(RUN / "runtime")}
    # In the caller's session, the end of its shell would hang up on whoever is stopped just then.
    return subprocess.Popen([*_ENTER, *command], env=environment, start_new_session=True)


class Disk:
    def __init__(self, name, megabytes):
        self.path = RUN / name
        self.path.mkdir()
        options = f"size={megabytes}m,mode=700"
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.path], check=True)

    def fill(self):
        """Takes all the room that there is now."""
        space = os.statvfs(self.path)
        if space.f_bavail == 0:
            return
        with open(self.path / "filler", "ab") as file:
            try:
                os.posix_fallocate(file.fileno(), file.tell(), space.f_bavail * space.f_frsize)
            except OSError as error:
                if error.errno != errno.ENOSPC:  # Someone else was quicker.
                    raise

    def free(self):
        (self.path / "filler").unlink(missing_ok=True)
