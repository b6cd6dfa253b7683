"""The figures. Those of an evaluation are exact: they sample neither tokens nor weights."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .policy import log_probabilities
from .task import Problems

_CHUNK = 1 << 16  # Fits the cache, and keeps an fp32 sum accurate.


def k3(trainer: Tensor, rollout: Tensor) -> float:
    """From both sides' log-probabilities of the sampled tokens."""
    gap = trainer.detach() - rollout
    return float((gap.expm1() - gap).mean())


def _chunks(model: nn.Module) -> list[Tensor]:
    flat = (one.detach().view(-1) for one in model.parameters())
    return [chunk for one in flat for chunk in torch.split(one, _CHUNK)]


class Evaluator:
    """Compares with the moment at which it was made."""

    def __init__(self, trainer: nn.Module, rollout: nn.Module, problems: Problems) -> None:
        self._rollout, self._problems = rollout, problems
        self._start = log_probabilities(rollout, problems.prompts)
        self._chunks = [
            (master, master.clone(), served, served.clone())
            for master, served in zip(_chunks(trainer), _chunks(rollout), strict=True)
        ]

    def evaluate(self) -> dict[str, float | None]:
        return {**self._of_policy(), **self._of_weights()}

    def _of_policy(self) -> Mapping[str, float]:
        now = log_probabilities(self._rollout, self._problems.prompts)
        return {
            "reward": float(now.gather(1, self._problems.answers).exp().mean()),
            "kl": float((now.exp() * (now - self._start)).sum(1).mean()),
        }

    def _of_weights(self) -> Mapping[str, float | None]:
        sums: dict[str, float] = defaultdict(float)
        for master, first_master, served, first_served in self._chunks:
            dw, dq = master.float() - first_master, served.float() - first_served
            sums["weights"] += len(dw)
            sums["dq dw"] += float(dq @ dw)
            sums["dw dw"] += float(dw @ dw)
            sums["dw"] += int(torch.count_nonzero(dw))
            sums["dq"] += int(torch.count_nonzero(dq))
        return {
            "update_delivered": sums["dq dw"] / sums["dw dw"] if sums["dw dw"] else None,
            "master_moved": sums["dw"] / sums["weights"],
            "served_moved": sums["dq"] / sums["weights"],
            "master_distance": sums["dw dw"] ** 0.5,
        }
