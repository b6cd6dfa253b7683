"""The sidecars and the publisher that all forms of Unstick share.

A run for each form would keep two bf16 copies for each, which the largest case has no room for.
"""

import os
import subprocess
import tempfile
from functools import cached_property

import torch

import unstick

from .contender import Arena
from .weights import Weights


class Sidecars:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._folder = arena.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        self.near = self._serve("near", arena.case.device, "--state-dir", self._folder)
        self.client = arena.stack.enter_context(unstick.Client(self.near))
        self._publisher = arena.stack.enter_context(unstick.Publisher(self.near))
        self.version = 0
        self.last: unstick.Prepared | None = None

    @cached_property
    def far(self) -> str:
        return self._serve("far", self._arena.case.receiver_device, "--join", self.near)

    @cached_property
    def ordinary(self) -> tuple[Weights, unstick.Prepared]:
        return self._arena.masters, unstick.Prepared(self._arena.masters)

    @cached_property
    def shared(self) -> tuple[Weights, unstick.Prepared]:
        masters = unstick.shared_copy(self._arena.masters)
        return masters, unstick.Prepared(masters)

    def publish(self, masters: unstick.Prepared) -> None:
        self.version = int(self._publisher.publish(masters, step=self.version + 1))
        self.last = masters

    def _serve(self, name: str, device: torch.device, *flags: str) -> str:
        address = f"unix:{self._folder}/{name}"
        words = [str(self._arena.executable), "serve", "--name", name, "--listen", address]
        words += ["--device", str(device), "--exit-with", str(os.getpid()), *flags]
        variables = {"SPDLOG_LEVEL": "err", **os.environ}
        process = subprocess.Popen(words, stdout=subprocess.PIPE, env=variables)
        self._arena.stack.enter_context(process)
        self._arena.stack.callback(process.terminate)
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError(f"the {name} sidecar did not start")
        return address
