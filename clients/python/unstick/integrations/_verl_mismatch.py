"""Reports how far the log-probabilities of verl's actor are from those of its rollouts."""

from typing import Any

import torch
from verl.utils import tensordict_utils
from verl.workers.utils.padding import no_padding_2_padding

from unstick.integrations._guard import ReportGuard
from unstick.records import Version
from unstick.trainer import Bridge

Batch = Any  # A TensorDict.

_SYNCS_REMEMBERED = 256


class MismatchReporter:
    """verl labels each sync with its `global_steps`, and each sample with those it came from."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._guard = ReportGuard()
        self._versions: dict[int, Version | None] = {}
        self._synced: Version | None = None
        self._reported_at: int | None = None

    def note_sync(self, label: int | None, version: Version | None) -> None:
        self._synced = version
        if label is not None:
            self._versions.pop(label, None)
            self._versions[label] = version
        if len(self._versions) > _SYNCS_REMEMBERED:
            del self._versions[next(iter(self._versions))]

    def wants(self, data: Batch, *, training: bool) -> bool:
        """In bypass mode verl computes nothing beforehand, so the first update must serve."""
        if "rollout_log_probs" not in data or self._guard.failed:
            return False
        return not training or (
            self._own_version() is not None and self._reported_at != self._bridge.step
        )

    def report(self, data: Batch, log_probs: torch.Tensor) -> None:
        self._reported_at = self._bridge.step
        self._guard.run(lambda: self._report(data, log_probs))

    def _report(self, data: Batch, log_probs: torch.Tensor) -> None:
        padded = data.select("rollout_log_probs", "response_mask").to_padded_tensor()
        mask = padded["response_mask"].cpu()
        trainer = no_padding_2_padding(log_probs, data)[:, : mask.shape[1]]
        given = torch.as_tensor(tensordict_utils.get(data, "temperature"), dtype=torch.float64)
        temperatures = given.cpu().expand(len(mask))
        # At 0, which is greedy decoding, the two sides do not scale the logits alike.
        for temperature in set(temperatures.tolist()) - {0}:
            self._bridge.report_mismatch(
                trainer,
                padded["rollout_log_probs"],
                mask=mask * (temperatures == temperature)[:, None],
                temperature=temperature,
                rollout_version=self._rollout_versions(data),
                trainer_version=self._own_version(),
            )

    def _own_version(self) -> Version | None:
        """The bridge cannot tell masters that were offloaded from masters that were changed."""
        synced = self._synced
        return synced if synced is not None and synced.step == self._bridge.step else None

    def _rollout_versions(self, data: Batch) -> list[Version | None]:
        """None for a sample that spans several syncs."""
        first, last = _labels(data, "min_global_steps"), _labels(data, "max_global_steps")
        return [self._versions.get(a) if a == b else None for a, b in zip(first, last, strict=True)]


def _labels(data: Batch, name: str) -> list[Any]:
    """verl's older trainers give them a column, and the newer leave them in `extra_fields`."""
    if name in data:
        return _column(data, name)
    return [(extra or {}).get(name) for extra in _column(data, "extra_fields")]


def _column(data: Batch, name: str) -> list[Any]:
    values = tensordict_utils.get(data, name)
    if isinstance(values, torch.Tensor):
        values = values.tolist()
    return values if isinstance(values, list) else [values] * len(data)
