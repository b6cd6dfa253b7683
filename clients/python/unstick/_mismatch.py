"""Turns both sides' log-probabilities, however they are held, into requests."""

import math
import numbers
import operator
import sys
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from unstick import _checks
from unstick.errors import RefusedError
from unstick.records import Version, identity_of
from unstick.v1 import stats_pb2

PerToken: TypeAlias = Any
"""A PyTorch tensor, a NumPy array or a list: one sequence, or a row for each."""
RolloutVersion: TypeAlias = SupportsIndex | Iterable[SupportsIndex | None] | None

_Row: TypeAlias = NDArray[np.float32]

# A request has whole sequences, and no more tokens than this unless one sequence does.
_TOKENS_PER_REQUEST = 1 << 20


class _Sequence(NamedTuple):
    trainer: _Row
    rollout: _Row
    version: int


class Report:
    """The tokens that count. All that can be checked without the coordinator has been."""

    def __init__(
        self,
        trainer_log_probs: PerToken,
        rollout_log_probs: PerToken,
        mask: PerToken | None,
        temperature: object,
        rollout_version: RolloutVersion,
    ) -> None:
        if not isinstance(temperature, numbers.Real) or not 0 < float(temperature) < math.inf:
            raise RefusedError(
                f"temperature must be above 0, not {temperature!r}: give the one at which the "
                "log-probabilities were taken, which for greedy decoding is usually 1"
            )
        self._temperature = float(temperature)
        trainer = _rows("trainer_log_probs", trainer_log_probs)
        rollout = _rows("rollout_log_probs", rollout_log_probs, len(trainer))
        masks = None if mask is None else _rows("mask", mask, len(trainer))
        self._sequences = [
            _Sequence(*_unmasked(i, trainer[i], rollout[i], masks[i] if masks else None), version)
            for i, version in enumerate(_versions(rollout_version, len(trainer)))
        ]

    def forget_versions(self) -> None:
        """Makes the lag unknown."""
        self._sequences = [one._replace(version=0) for one in self._sequences]

    def requests(
        self, run: str, trainer_version: int, report_id: str | None
    ) -> Iterator[stats_pb2.ReportMismatchRequest]:
        report_id = report_id or uuid.uuid4().hex
        for number, part in enumerate(_parts(self._sequences)):
            request = stats_pb2.ReportMismatchRequest(
                run=run,
                id=f"{report_id}/{number}",
                trainer_version=operator.index(trainer_version),
                trainer_identity=identity_of(trainer_version),
                temperature=self._temperature,
            )
            for one in part:
                request.rollout_versions.append(one.version)
                request.rollout_identities.append(identity_of(one.version))
                request.lengths.append(len(one.trainer))
                request.trainer_log_probs.extend(one.trainer.tolist())
                request.rollout_log_probs.extend(one.rollout.tolist())
            yield request


def _parts(sequences: Sequence[_Sequence]) -> list[list[_Sequence]]:
    parts: list[list[_Sequence]] = [[]]
    tokens = 0
    for one in sequences:
        if tokens and tokens + len(one.trainer) > _TOKENS_PER_REQUEST:
            parts.append([])
            tokens = 0
        parts[-1].append(one)
        tokens += len(one.trainer)
    return parts


def _is_tensor(data: object) -> bool:
    # PyTorch is optional, and if nobody has imported it, this is not a tensor.
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(data, torch.Tensor)


def _array(what: str, data: PerToken) -> _Row:
    if isinstance(data, np.ma.MaskedArray):
        raise RefusedError(f"{what} is a masked array, whose mask would be lost: use mask=")
    try:
        if _is_tensor(data) and not data.is_complex():
            data = data.detach().cpu().float().numpy()
        array = np.asarray(data)
        if array.dtype.kind in "cSU":
            raise TypeError(f"its dtype is {array.dtype}")
        with np.errstate(over="ignore"):
            return array.astype(np.float32, copy=False)  # None becomes NaN.
    except (TypeError, ValueError, RuntimeError) as error:
        raise RefusedError(f"{what} cannot be read as real numbers: {error}") from None


def _rows(what: str, data: PerToken, expected: int | None = None) -> list[_Row]:
    if _is_tensor(data) and data.is_nested:
        data = data.detach().cpu().unbind()
    if isinstance(data, np.ndarray) and data.dtype == object:
        data = data.tolist()
    if isinstance(data, list | tuple) and not (data and _is_one_number(data[0])):
        rows = [_array(what, row) for row in data]
    else:
        array = _array(what, data)
        if array.ndim not in (1, 2):
            raise RefusedError(f"{what} must have 1 or 2 dimensions, not the shape {array.shape}")
        rows = list(np.atleast_2d(array))
    for number, row in enumerate(rows):
        if row.ndim != 1:
            raise RefusedError(
                f"sequence {number} of {what} must have one number for each token, "
                f"not the shape {row.shape}"
            )
    if expected not in (None, len(rows)):
        raise RefusedError(f"trainer_log_probs has {expected} sequences, but {what} {len(rows)}")
    return rows


def _is_one_number(data: object) -> bool:
    return data is None or isinstance(data, numbers.Number) or getattr(data, "ndim", 1) == 0


def _unmasked(number: int, trainer: _Row, rollout: _Row, mask: _Row | None) -> tuple[_Row, _Row]:
    """One side may lack the other's padding, if the mask leaves that out."""
    sizes = f"sequence {number} has {len(trainer)} tokens in trainer_log_probs"
    if mask is None:
        if len(trainer) != len(rollout):
            raise RefusedError(f"{sizes}, but {len(rollout)} in rollout_log_probs")
        return trainer, rollout
    (kept,) = mask.nonzero()
    if (other := mask[kept][mask[kept] != 1]).size:
        raise RefusedError(f"mask must hold only 0 and 1, not {other[0]:g}")
    shorter, longer = sorted((len(trainer), len(rollout)))
    if len(mask) != longer or mask[shorter:].any():
        raise RefusedError(f"{sizes}, {len(rollout)} in rollout_log_probs and {len(mask)} in mask")
    return trainer[kept], rollout[kept]


def _versions(given: Any, sequences: int) -> list[int]:  # noqa: ANN401
    def number(version: Any) -> int:  # noqa: ANN401
        if isinstance(version, Version):
            return version
        return 0 if version is None else _checks.whole("rollout_version", version, least=1)

    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str) or not isinstance(given, Iterable):
        return [number(given)] * sequences
    versions = [number(version) for version in given]
    if len(versions) != sequences:
        raise RefusedError(
            f"rollout_version has {len(versions)} entries for {sequences} sequences: "
            "give one number for all, or one for each"
        )
    return versions
