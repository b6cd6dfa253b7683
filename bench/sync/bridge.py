"""Unstick with its defaults: stochastic rounding, statistics, and digests checked by read-back."""

import functools

import unstick

from .case import Case
from .contender import Arena, Contender, Setting
from .receivers import Receiver
from .sidecars import LinkedSidecars, MappingSidecars, Sidecars


@functools.cache
def _subscription(receiver: Receiver, address: str) -> tuple[unstick.Subscriber, unstick.Prepared]:
    name = f"{receiver.rank}-{address.rpartition('/')[2]}"
    return unstick.Subscriber(address, name=name), unstick.Prepared(receiver.targets)


def _load(receiver: Receiver, address: str, newer_than: int) -> None:
    subscriber, targets = _subscription(receiver, address)
    subscriber.load_into(targets, newer_than=newer_than)


class Local(Contender):
    """The receivers load from the trainer's sidecar."""

    warm_ups = 3  # Versions take turns in a few buffers, whose pages each receiver must map.
    placement: type[Sidecars] = Sidecars

    @staticmethod
    def obstacle(case: Case) -> str | None:
        return None if case.colocated else "another device has a sidecar of its own"

    def __init__(self, arena: Arena, *, shared: bool = False) -> None:
        super().__init__(arena)
        self._sidecars = arena.only(self.placement)
        self.masters, self._prepared = self._sidecars.shared if shared else self._sidecars.ordinary

    def prepare(self, setting: Setting) -> None:
        # Other masters are registered anew, which a trainer does only once.
        if self._sidecars.last is not self._prepared:
            self.sync()
            self.stages()

    def sync(self) -> None:
        self.arena.receivers.begin(_load, self._sidecars.source, self._sidecars.version)
        self._sidecars.publish(self._prepared)
        self.arena.receivers.wait()

    def stages(self) -> dict[str, float]:
        """It also waits for the version's statistics, so that they cannot slow the next turn."""
        return {
            key.removeprefix("stages/"): seconds
            for key, seconds in self._sidecars.client.stats().items()
            if key.startswith("stages/")
        }


class Crossing(Local):
    """The receivers load from a second sidecar, which gets each version over a link."""

    placement: type[Sidecars] = LinkedSidecars

    @staticmethod
    def obstacle(case: Case) -> str | None:
        shared = case.on_gpu and case.colocated
        return "two sidecars on one GPU would link by sockets" if shared else None


class Mapped(Crossing):
    """The receivers load from a second sidecar, which maps the buffers of the trainer's."""

    placement = MappingSidecars
