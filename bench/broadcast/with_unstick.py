"""A row's deliveries by Unstick."""

import time

import unstick
from hosts import Host, Hosts
from remote import Remote, results, together
from seeded_trainer import SeededTrainer

from .bits import Reference
from .engine import Engine
from .figures import Figures, Meter
from .model import Cut, bytes_of
from .rows import Row

# The first declares the engines' slices and forms the links, and all three allocate buffers.
_WARM_UPS = 3


class _Job:
    def __init__(self, hosts: Hosts, row: Row, reference: Reference) -> None:
        self._hosts, self._row, self._reference = hosts, row, reference
        self._trainer_hosts = [hosts.add() for _ in range(row.trainers)]
        addresses = [
            hosts.sidecar(host, leads=n == 0) for n, host in enumerate(self._trainer_hosts)
        ]
        self._client = hosts.enter_context(unstick.Client(addresses[0]))
        self._trainers = [
            hosts.start(host, SeededTrainer, addresses[rank], reference.shapes, rank, row.trainers)
            for rank, host in enumerate(self._trainer_hosts)
        ]
        self._engines: dict[Remote, Cut] = {}
        self._needs: dict[Host, int] = {}
        self._step = 0
        for cut in row.hosts:
            self._add_engines(hosts.add(), cut)
        results([*self._trainers, *self._engines])

    def deliver(self) -> Figures:
        """A new version, to engines that are already waiting."""
        self._step += 1
        engines = list(self._engines)
        for engine in engines:
            engine.begin("load")
        if self._step > 1:  # Until then there is no run to ask about.
            self._until_all_wait()
        meter = Meter(self._hosts, self._trainer_hosts, self._needs)
        start = min(together(self._trainers, "publish", self._step))
        figures = meter.read(max(results(engines)) - start)
        self._check(engines)
        return figures

    def join_late(self) -> Figures:
        """The current version, to a new host. Its traffic counts from before its sidecar joins."""
        host = self._hosts.add()
        meter = Meter(self._hosts, self._trainer_hosts, {host: bytes_of(self._reference.shapes)})
        engines = self._add_engines(host, Cut())
        results(engines)
        start = time.monotonic()
        figures = meter.read(max(together(engines, "load")) - start)
        self._check(engines)
        return figures

    def _add_engines(self, host: Host, cut: Cut) -> list[Remote]:
        shapes, added = self._reference.shapes, []
        for n in range(self._row.engines):
            if n == 0 or self._row.sidecar_each:
                address = self._hosts.sidecar(host)
            added.append(self._hosts.start(host, Engine, address, f"{host.ip}-{n}", shapes, cut))
        self._engines |= dict.fromkeys(added, cut)
        self._needs[host] = bytes_of(cut.shapes(shapes))
        return added

    def _until_all_wait(self) -> None:
        deadline = time.monotonic() + 60
        while sum(one.waiting for one in self._client.status().subscribers) < len(self._engines):
            if time.monotonic() > deadline:
                raise RuntimeError("the status does not show all the engines waiting")
            time.sleep(0.01)

    def _check(self, engines: list[Remote]) -> None:
        cuts = [self._engines[engine] for engine in engines]
        self._reference.check(self._step, zip(cuts, together(engines, "hashes"), strict=True))


def measure(hosts: Hosts, row: Row, reference: Reference, repeats: int) -> list[Figures]:
    job = _Job(hosts, row, reference)
    for _ in range(_WARM_UPS):
        job.deliver()
    return [job.join_late() if row.late else job.deliver() for _ in range(repeats)]
