"""Runs the real `unstick` executable."""

import contextlib
import glob
import json
import os
import re
import signal
import socket
import subprocess
import time
import weakref
from pathlib import Path

ROOT = Path(__file__).parents[2]
EXECUTABLE = Path(os.environ.get("UNSTICK_TEST_EXECUTABLE", ROOT / "build/bin/unstick"))


def run(*words, **options):
    command = [EXECUTABLE, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def succeeds(*words, **options):
    result = run(*words, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fails(*words, **options):
    """Returns the one message that a failing command must print."""
    result = run(*words, **options)
    assert result.returncode in (1, 2), result
    assert result.stdout == ""
    message = re.sub(r"(?m)^\d{4}-\d\d-\d\d .*\n", "", result.stderr)  # Less a server's log.
    assert message.startswith("unstick: ")
    assert message.count("\n") == 1, result.stderr
    return message


def eventually(condition):
    """Asks less often as time goes by, since many conditions start a process."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < 120, "the condition never held"
        time.sleep(min(0.005 + waited / 20, 0.1))
    return result


class Sidecar:
    """Listens on a Unix socket, `address`, and on a free loopback port, `tcp`.

    `url` is that of its status page, if it serves one.
    """

    def __init__(self, directory, *flags, command="serve", prefix=(), env=None):
        """`prefix` runs it on another network, and `env` adds to its environment."""
        if command == "serve" and "--device" not in flags:
            flags = ("--device", "cpu", *flags)
        self.command = [*prefix, EXECUTABLE, command, "--exit-with", str(os.getpid())]
        self.env = env or {}
        self.directory = directory
        self.address = f"unix:{directory}/s"
        # Bound, but not listening: nothing else is given the port while the sidecar restarts.
        port = socket.socket()
        port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        port.bind(("127.0.0.1", 0))
        self._free_port = weakref.finalize(self, port.close)
        self.tcp = f"127.0.0.1:{port.getsockname()[1]}"
        self.flags = flags
        self.start()

    def start(self):
        words = ["--listen", self.address, "--listen", self.tcp, "--state-dir", self.directory]
        self.process = subprocess.Popen(
            [*self.command, *words, *self.flags],
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | self.env,
        )
        with self.process.stdout as output:
            lines = output.buffer.read1().decode().splitlines()  # They come in one write.
        assert lines[:1] == [f"listening on {self.address}"]
        self.url = lines[-1].split()[-1] if lines[-1].startswith("status page at ") else None

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(30)

    def restart(self):
        self.stop(signal.SIGKILL)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._free_port()
        if self.process.returncode is None:
            try:
                self.process.send_signal(signal.SIGCONT)
                assert self.stop() == 0, "the sidecar crashed, or did not stop cleanly"
            finally:
                self.process.kill()

    def cli(self, *words):
        return succeeds(*words, "--address", self.address)

    def json(self, *words):
        return json.loads(self.cli(*words, "--json"))

    def fails(self, *words):
        return fails(*words, "--address", self.address)

    def run_status(self):
        (only,) = self.json("status")["runs"]
        return only

    def wait_for_step(self, waiting_for):
        """Until a step is under way that waits for exactly these ranks."""
        eventually(
            lambda: any(
                launch["step"] is not None and launch["waiting_for"] == waiting_for
                for run in self.json("status")["runs"]
                for launch in run["launches"]
            )
        )

    def descriptors(self):
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def memory(self, field):
        return memory_of(self.process.pid, field)

    def children(self):
        """Its links, or a host's sidecars."""
        found = []
        for stat in map(Path, glob.glob("/proc/[0-9]*/stat")):  # Path.glob raises if one ends.
            with contextlib.suppress(OSError):
                state, parent = stat.read_text().rsplit(") ", 1)[1].split()[:2]
                if int(parent) == self.process.pid and state != "Z":
                    found.append(int(stat.parent.name))
        return sorted(found)

    def member(self, name):
        members = self.json("status")["members"]
        return next(member for member in members if member["sidecar"]["name"] == name)

    def subscriber(self, name):
        return next(one for one in self.run_status()["subscribers"] if one["name"] == name)


def memory_of(pid, field):
    """A field of /proc/PID/status, such as VmHWM, in bytes."""
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.split(f"{field}:")[1].split()[0])


def _state_of(task):
    """The letter of a process or thread under /proc, which is Z once it has ended."""
    try:
        return (task / "stat").read_text().rsplit(") ", 1)[1][0]
    except OSError:
        return "Z"


def is_running(pid):
    return _state_of(Path(f"/proc/{pid}")) != "Z"


def freeze(pid):
    """Stops a process. The signal alone lets its threads go on until one has taken it."""
    os.kill(pid, signal.SIGSTOP)
    eventually(lambda: {*map(_state_of, Path(f"/proc/{pid}/task").iterdir())} <= {"T", "Z"})
