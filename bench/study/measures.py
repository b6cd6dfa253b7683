"""The figures. Those of an evaluation are exact: they sample neither tokens nor weights."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from .policy import log_probabilities
from .start import masters_of
from .task import Problems

_CHUNK = 1 << 16  # Fits the cache, and keeps an fp32 sum accurate.


def k3(trainer: Tensor, rollout: Tensor) -> float:
    """From both sides' log-probabilities of the sampled answers."""
    gap = trainer.detach() - rollout
    return float((gap.expm1() - gap).mean())


def _chunks(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    return (chunk for one in tensors for chunk in torch.split(one.detach().view(-1), _CHUNK))


def _kl(now: Tensor, start: Tensor) -> Tensor:
    """At each place."""
    return (now.exp() * (now - start)).sum(-1)


class Evaluator:
    """Compares with the moment at which it was made."""

    def __init__(
        self, trainer: nn.Module, rollout: nn.Module, problems: Problems, unrelated: Problems
    ) -> None:
        self._trainer, self._rollout = trainer, rollout
        self._problems, self._unrelated = problems, unrelated
        self._start = self._predict()
        self._first = [(master.clone(), served.clone()) for master, served in self._weights()]

    def evaluate(self, *, at_start: bool = False) -> dict[str, float | None]:
        predicted = self._start if at_start else self._predict()
        return {**self._of_policy(*predicted), **self._of_weights()}

    def _predict(self) -> list[Tensor]:
        # The drift on other texts is smaller than the noise of bf16 activations.
        elsewhere = log_probabilities(self._rollout, self._unrelated, wide=True)
        return [log_probabilities(self._rollout, self._problems), elsewhere]

    def _weights(self) -> Iterable[tuple[Tensor, Tensor]]:
        masters, served = masters_of(self._trainer), self._rollout.parameters()
        return zip(_chunks(masters), _chunks(served), strict=True)

    def _of_policy(self, now: Tensor, elsewhere: Tensor) -> Mapping[str, float]:
        of_answers = now.gather(2, self._problems.answers[..., None]).sum(1)
        return {
            "reward": float(of_answers.exp().mean()),
            "kl": float(_kl(now, self._start[0]).sum(1).mean()),
            "kl_unrelated": float(_kl(elsewhere, self._start[1]).mean()),
        }

    def _of_weights(self) -> Mapping[str, float | None]:
        sums: dict[str, float] = defaultdict(float)
        for (master, served), (first_master, first_served) in zip(
            self._weights(), self._first, strict=True
        ):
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
