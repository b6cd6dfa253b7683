"""A row's deliveries by PyTorch's Gloo broadcast, of weights that are already cast and packed."""

import os
import time

from hosts import INTERFACE, Hosts
from remote import results, together

from .bits import WrongResultError
from .figures import Figures, Meter
from .rows import Row


class Rank:
    """The trainers come first. Each broadcasts its share in a group with all the engines."""

    def __init__(self, store: str, rank: int, ranks: int, trainers: int, size: int) -> None:
        # Here, so that only the ranks take the time to import it.
        import torch
        import torch.distributed as dist

        os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
        dist.init_process_group("gloo", store, world_size=ranks, rank=rank)
        self._dist, self._rank = dist, rank
        self._shares = []
        for source in range(trainers):
            group = dist.new_group([source, *range(trainers, ranks)])
            if isinstance(group, dist.ProcessGroup):  # This rank is in it.
                weights = torch.zeros(size // 2 // trainers, dtype=torch.bfloat16)
                dist.broadcast(weights[:1], source, group)  # Connects them.
                self._shares.append((source, group, weights))

    def move(self, value: int) -> None:
        for source, _, weights in self._shares:
            if source == self._rank:
                weights.fill_(value)

    def broadcast(self) -> tuple[float, float]:
        start = time.monotonic()
        for work in [self._dist.broadcast(w, s, group, True) for s, group, w in self._shares]:
            assert work is not None
            work.wait()
        return start, time.monotonic()

    def holds(self, value: int) -> bool:
        return all(bool((weights == value).all()) for _, _, weights in self._shares)

    def close(self) -> None:
        self._dist.destroy_process_group()


def measure(hosts: Hosts, row: Row, size: int, repeats: int) -> list[Figures]:
    trainers = [hosts.add() for _ in range(row.trainers)]
    needs = {hosts.add(): size for _ in row.hosts}
    places = trainers + [host for host in needs for _ in range(row.engines)]
    store = f"file://{hosts.folder}/store"
    ranks = [
        hosts.start(host, Rank, store, rank, len(places), row.trainers, size)
        for rank, host in enumerate(places)
    ]
    results(ranks)
    rounds = []
    for value in range(1, 1 + repeats):
        together(ranks, "move", value)
        meter = Meter(hosts, trainers, needs)
        starts, ends = zip(*together(ranks, "broadcast"), strict=True)
        rounds.append(meter.read(max(ends) - min(starts[: row.trainers])))
        if not all(together(ranks, "holds", value)):
            raise WrongResultError("Gloo's broadcast left a rank with wrong weights")
    return rounds
