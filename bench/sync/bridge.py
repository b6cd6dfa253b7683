"""Unstick with its defaults: stochastic rounding, statistics, and digests checked by read-back."""

import functools

import torch

import unstick

from .case import Case
from .contender import Arena, Contender, Setting
from .receivers import Receiver
from .sidecars import AttachedSidecars, LinkedSidecars, MappingSidecars, Sidecars
from .weights import Weights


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


class Attached(Local):
    """A model under `attach`. Its publish also loads the trainer's own forward weights."""

    placement = AttachedSidecars

    @staticmethod
    def obstacle(case: Case) -> str | None:
        return "it is measured on the CPU" if case.on_gpu else None

    def __init__(self, arena: Arena) -> None:
        Contender.__init__(self, arena)
        self._sidecars = sidecars = arena.only(AttachedSidecars)
        model = _model_of(arena.masters)
        self.masters = {name: weight.data for name, weight in model.named_parameters()}
        optimizer = torch.optim.SGD(model.parameters())
        bridge = unstick.attach(
            model, optimizer, step=lambda: sidecars.version + 1, address=sidecars.source
        )
        self._bridge = arena.stack.enter_context(bridge)

    def prepare(self, setting: Setting) -> None:
        pass

    def sync(self) -> None:
        self.arena.receivers.begin(_load, self._sidecars.source, self._sidecars.version)
        self._sidecars.version = int(self._bridge.publish() or 0)
        self.arena.receivers.wait()


def _model_of(masters: Weights) -> torch.nn.Module:
    model = torch.nn.Module()
    for name, master in masters.items():
        *path, leaf = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, torch.nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, torch.nn.Parameter(master.clone()))
    return model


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
