"""Hosts on a private network, with their sidecars and their processes."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from harness import support
from remote import Remote

# Not eth0, by which tests/support/vllm_server.py knows a network that has a way out.
INTERFACE = "private0"


class Host(NamedTuple):
    ip: str
    prefix: tuple[str, ...]
    """The words that run a command on it."""


class Traffic(NamedTuple):
    sent: int
    received: int


def skip_without_namespaces(benchmark: str) -> None:
    if not support("network").can_make_namespaces():
        print(f"{benchmark}: skipped, since this user cannot make a network namespace.")
        sys.exit(0)


class Hosts(contextlib.ExitStack[None]):
    """Each is a network namespace. With `megabits`, each link is held to that, each way."""

    def __init__(self, executable: Path, megabits: int | None = None) -> None:
        super().__init__()
        self._executable, self._megabits = executable, megabits
        self._network = self.enter_context(support("network").Network(INTERFACE))
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self._coordinator: str | None = None
        self._sidecars = 0

    def add(self) -> Host:
        ip, prefix = self._network.add_host()
        host = Host(ip, tuple(prefix))
        if self._megabits is not None:
            self._network.limit(host.ip, f"{self._megabits}mbit")
        return host

    def traffic(self, host: Host) -> Traffic:
        return Traffic(*self._network.traffic(host.ip))

    def sidecar(self, host: Host, *, leads: bool = False) -> str:
        """Its address. One that `leads` has a coordinator inside, which later ones join."""
        self._sidecars += 1
        name = f"sidecar-{self._sidecars}"
        address = f"unix:{self.folder}/{name}.sock"
        words = [*host.prefix, str(self._executable), "serve", "--device", "cpu", "--name", name]
        words += ["--listen", address, "--exit-with", str(os.getpid())]
        if leads:
            self._coordinator = f"{host.ip}:{7400 + self._sidecars}"  # A host may have several.
            words += ["--listen", self._coordinator, "--insecure"]
            words += ["--state-dir", str(self.folder / name)]
        else:
            assert self._coordinator is not None
            words += ["--join", self._coordinator]
        variables = {"SPDLOG_LEVEL": "err", **os.environ, "GLOO_SOCKET_IFNAME": INTERFACE}
        process = self.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, env=variables))
        self.callback(process.terminate)
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError(f"the sidecar on {host.ip} did not start")
        return address

    def start(
        self,
        host: Host,
        factory: Callable[..., object],
        *args: object,
        python: str = sys.executable,
    ) -> Remote:
        """`factory(*args)` on that host. Its first `result` waits until it has been made."""
        remote = Remote([*host.prefix, python], factory, *args)
        self.callback(remote.close)
        return remote
