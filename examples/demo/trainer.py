"""One rank of a trainer: its part of each fp32 master, and their bf16 copy for the forward pass."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch

import unstick
from model_source import load_model


class Movement(NamedTuple):
    """Sums since step 0. `w` is a master, `q` what Unstick serves and `n` the nearest bf16."""

    weights: float = 0
    q_moved: float = 0
    n_moved: float = 0
    dw_dw: float = 0
    dq_dw: float = 0
    dn_dw: float = 0

    @staticmethod
    def total(parts: Iterable["Movement"]) -> "Movement":
        return Movement(*map(sum, zip(*parts, strict=True)))

    def __str__(self) -> str:
        if not self.dw_dw:
            return f"{'-':>7}  {'-':>7}   {'-':>7}  {'-':>7}"
        moved = f"{self.q_moved / self.weights:7.2%}  {self.n_moved / self.weights:7.2%}"
        return f"{moved}   {self.dq_dw / self.dw_dw:7.1%}  {self.dn_dw / self.dw_dw:7.1%}"


class TrainerRank:
    def __init__(self, address: str, folder: Path, rank: int, world_size: int, lr: float) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(rank)
        self._masters: dict[str, unstick.Shard] = {}
        self._forward: dict[str, unstick.Shard] = {}
        self._tensors: list[tuple[torch.Tensor, ...]] = []
        # Like most RL runs, this one starts from weights that bf16 holds exactly.
        model = load_model(folder, torch.bfloat16)
        names: dict[torch.Tensor, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        for parameter, (name, *_) in names.items():
            flat = parameter.detach().flatten()
            start, end = (flat.numel() * r // world_size for r in (rank, rank + 1))
            base = flat[start:end].clone()
            master, served = base.float(), torch.empty_like(base)
            self._masters[name] = unstick.Shard(master, parameter.shape, start=start)
            self._forward[name] = unstick.Shard(served, parameter.shape, start=start)
            self._tensors.append((master, served, base, lr * torch.randn_like(master).sign()))

        ties = [tied for tied in names.values() if len(tied) > 1]
        self._publisher = unstick.Publisher(address, rank=rank, world_size=world_size, ties=ties)
        self._subscriber = unstick.Subscriber(
            address, name="trainer", rank=rank, world_size=world_size
        )

    def step(self, step: int) -> int:
        if step > 0:
            for master, _, _, update in self._tensors:
                master += update
        return self._publisher.publish(self._masters, step)

    def load(self) -> int:
        """Takes the served bits for the forward pass. Returns the sum of their digests."""
        self._subscriber.load_into(self._forward)
        return sum(map(unstick.digest, self._forward.values()))

    def movement(self) -> Movement:
        parts = []
        for tensors in self._tensors:
            # In pieces that fit the cache.
            for master, served, base in zip(
                *(torch.split(t, 1 << 16) for t in tensors[:3]), strict=True
            ):
                start = base.float()
                dw, dq, dn = master - start, served - start, master.bfloat16() - start
                sums = dq.count_nonzero(), dn.count_nonzero(), dw @ dw, dq @ dw, dn @ dw
                parts.append(Movement(len(dw), *map(float, sums)))
        return Movement.total(parts)
