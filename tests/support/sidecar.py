"""Runs the real `unstick` executable."""

import json
import os
import signal
import subprocess
import time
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
    assert result.stderr.startswith("unstick: ")
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


class Sidecar:
    """Listens on a Unix socket, `address`, and on a free loopback port, `tcp`."""

    def __init__(self, directory, *flags):
        self.directory = directory
        self.address = f"unix:{directory}/s"
        self.tcp = "127.0.0.1:0"
        self.flags = flags
        self.start()

    def start(self):
        words = ["--listen", self.address, "--listen", self.tcp, "--state-dir", self.directory]
        self.process = subprocess.Popen(
            [EXECUTABLE, "serve", *words, *self.flags], stdout=subprocess.PIPE, text=True
        )
        with self.process.stdout as lines:
            assert lines.readline() == f"listening on {self.address}\n"
            self.tcp = lines.readline().split()[-1]

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(30)

    def restart(self):
        self.stop(signal.SIGKILL)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        if self.process.returncode is None:
            try:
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
        """A field of /proc/PID/status, such as VmHWM, in bytes."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.split(f"{field}:")[1].split()[0])
