"""The sidecars and the publisher of each placement of the receivers.

Ordinary and shared masters take turns in one run, to save two bf16 copies. Placements cannot,
since a second sidecar gets every version, and would do so during the others' turns.
"""

import os
import subprocess
import tempfile
from functools import cached_property

import torch

import unstick

from .contender import Arena
from .weights import Weights


def _shared_masters(arena: Arena) -> Weights:
    return unstick.shared_copy(arena.masters)


class Sidecars:
    """One, for the trainer and the receivers."""

    within_host: str | None = None

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._folder = arena.stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        near = self._serve("near", arena.case.device, "--state-dir", self._folder)
        self.client = arena.stack.enter_context(unstick.Client(near))
        self._publisher = arena.stack.enter_context(unstick.Publisher(near))
        self.source = near
        if self.within_host is not None:
            self.source = self._serve("far", arena.case.receiver_device, "--join", near)
        self.version = 0
        self.last: unstick.Prepared | None = None

    @cached_property
    def ordinary(self) -> tuple[Weights, unstick.Prepared]:
        return self._arena.masters, unstick.Prepared(self._arena.masters)

    @cached_property
    def shared(self) -> tuple[Weights, unstick.Prepared]:
        masters = self._arena.only(_shared_masters)
        return masters, unstick.Prepared(masters)

    def publish(self, masters: unstick.Prepared) -> None:
        self.version = int(self._publisher.publish(masters, step=self.version + 1))
        self.last = masters

    def _serve(self, name: str, device: torch.device, *flags: str) -> str:
        address = f"unix:{self._folder}/{name}"
        words = [str(self._arena.executable), "serve", "--name", name, "--listen", address]
        words += ["--device", str(device), "--exit-with", str(os.getpid()), *flags]
        words += ["--within-host", self.within_host] if self.within_host else []
        variables = {"SPDLOG_LEVEL": "err", **os.environ}
        process = subprocess.Popen(words, stdout=subprocess.PIPE, env=variables)
        self._arena.stack.enter_context(process)
        self._arena.stack.callback(process.terminate)
        if not (process.stdout and process.stdout.readline()):
            raise RuntimeError(f"the {name} sidecar did not start")
        return address


class AttachedSidecars(Sidecars):
    """Another one, since a run has one launch at a time."""


class MappingSidecars(Sidecars):
    """The receivers have a second one, which maps the first one's buffers."""

    within_host = "map"


class LinkedSidecars(Sidecars):
    """The receivers have a second one, which uses a link as it would from another host."""

    within_host = "link"
