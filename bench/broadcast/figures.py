"""What one delivery cost, by the clock and by the interfaces' counters."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hosts import Host, Hosts


class Figures(NamedTuple):
    seconds: float
    sent: int
    """The bytes of all trainer hosts."""
    taken_in: float
    """The most of any engine host, over what its engines need."""


def summary(rounds: Sequence[Figures]) -> Figures:
    """The median time, and the worst traffic."""
    seconds, sent, taken_in = zip(*rounds, strict=True)
    return Figures(statistics.median(seconds), max(sent), max(taken_in))


class Meter:
    """Counts from when it is made. `needs` has the bytes that each engine host needs."""

    def __init__(self, hosts: Hosts, trainers: Sequence[Host], needs: Mapping[Host, int]) -> None:
        self._traffic = hosts.traffic
        self._sent = {host: hosts.traffic(host).sent for host in trainers}
        self._received = {host: hosts.traffic(host).received for host in needs}
        self._needs = needs

    def read(self, seconds: float) -> Figures:
        sent = sum(self._traffic(host).sent - before for host, before in self._sent.items())
        taken_in = max(
            (self._traffic(host).received - before) / self._needs[host]
            for host, before in self._received.items()
        )
        return Figures(seconds, sent, taken_in)
