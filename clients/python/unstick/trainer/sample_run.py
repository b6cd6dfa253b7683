"""Makes the samples of an observed model the versions of a small run of their own."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

import torch

from unstick.errors import UnstickError
from unstick.publisher import Publisher
from unstick.records import Counts, Version
from unstick.trainer.joining import given_address
from unstick.trainer.options import Options
from unstick.trainer.ranks import Ranks
from unstick.trainer.sidecars import JobSidecars

# A sample is small, and training must not wait long for statistics.
_TIMEOUT_SECONDS = 10.0
_RECONNECT_SECONDS = 1.0


class Outcome(NamedTuple):
    version: Version | None
    problem: str = ""


def _packed(version: Version) -> list[object]:
    times = {"commit_time": version.commit_time.isoformat()}
    return [int(version), vars(version) | times | {"counts": dataclasses.asdict(version.counts)}]


def _unpacked(number: int, fields: dict[str, Any]) -> Version:
    version = Version(number)
    vars(version).update(fields, counts=Counts(**fields["counts"]))
    version.commit_time = datetime.fromisoformat(fields["commit_time"])
    return version


class SampleRun:
    """Its calls are collective, but only rank 0 talks to the sidecar."""

    def __init__(self, options: Options, ranks: Ranks, stack: contextlib.ExitStack) -> None:
        self._options, self._ranks, self._afresh = options, ranks, options.afresh
        self._publisher: Publisher | None = None
        self.address: str = ranks.from_first(lambda: self._open(stack))

    @property
    def out_of_reach(self) -> bool:
        """Whether it is a private socket on another host."""
        socket = self.address.removeprefix("unix:")
        return self._ranks.rank > 0 and socket != self.address and not os.path.exists(socket)

    def publish(self, sample: Mapping[str, torch.Tensor], step: int) -> Outcome:
        told = self._ranks.from_first(lambda: self._publish(sample, step))
        return Outcome(None, told) if isinstance(told, str) else Outcome(_unpacked(*told))

    def _open(self, stack: contextlib.ExitStack) -> str:
        if (address := given_address(self._options)) is None:
            sidecars = JobSidecars(Ranks(None, alone=True), torch.device("cpu"), self._options)
            stack.callback(sidecars.close)
            address = sidecars.address
        self.address = address
        self._publisher = self._connect(3.0)
        stack.callback(self._close)
        return address

    def _publish(self, sample: Mapping[str, torch.Tensor], step: int) -> list[object] | str:
        try:
            self._publisher = self._publisher or self._connect(_RECONNECT_SECONDS)
            # The statistics take a run of single columns whole, and do not sample it again.
            columns = {name: values[:, None] for name, values in sample.items()}
            version = self._publisher.publish(columns, step)
        except UnstickError as error:
            self._close()
            return str(error)
        self._afresh = False
        return _packed(version)

    def _connect(self, patience: float) -> Publisher:
        return Publisher(
            self.address,
            run=self._options.run,
            mode=self._options.mode,
            afresh=self._afresh,
            timeout=_TIMEOUT_SECONDS,
            connect_timeout=patience,
            credentials=self._options.credentials,
        )

    def _close(self) -> None:
        publisher, self._publisher = self._publisher, None
        if publisher is not None:
            publisher.close()
