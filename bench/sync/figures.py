"""Turns a case's timings into figures. Every ratio is taken within a round."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from .contender import Setting
from .measure import Result, Series
from .roster import MATCHES, Match


@dataclass(frozen=True)
class Spread:
    low: float  # The first quartile.
    median: float
    high: float


@dataclass(frozen=True)
class Timing:
    setting: Setting
    rounds: list[float]
    seconds: Spread
    of_floor: Spread
    stage_shares: dict[str, float]


@dataclass(frozen=True)
class Comparison:
    baseline: str
    speedups: dict[str, Spread]  # By form of Unstick.
    target: float | None
    missed: bool


@dataclass(frozen=True)
class Figures:
    scale: float
    receivers: int
    weights: int
    memory: int
    floor_bytes: int
    bandwidth: Spread | None
    timings: dict[str, Timing]
    comparisons: list[Comparison]
    skipped: dict[str, str]


def _spread(values: Iterable[float]) -> Spread:
    found = list(values)
    if len(found) == 1:
        return Spread(found[0], found[0], found[0])
    return Spread(*statistics.quantiles(found, n=4, method="inclusive"))


def _ratio(above: list[float], below: list[float]) -> Spread:
    # A slow contender has only the first rounds.
    return _spread(a / b for a, b in zip(above, below, strict=False))


def _timing(series: Series, floors: list[float]) -> Timing:
    rounds = list(zip(series.stages, series.seconds, strict=True))
    return Timing(
        setting=series.setting,
        rounds=series.seconds,
        seconds=_spread(series.seconds),
        of_floor=_ratio(series.seconds, floors),
        stage_shares={
            stage: statistics.median(stages.get(stage, 0) / whole for stages, whole in rounds)
            for stage in series.stages[0]
        },
    )


def _comparison(match: Match, result: Result) -> Comparison:
    speedups = {
        form: _ratio(result.series[match.baseline].seconds, result.series[form].seconds)
        for form in match.forms
        if form in result.series
    }
    target = None if result.case.on_gpu else match.target
    missed = target is not None and next(iter(speedups.values())).median < target
    return Comparison(match.baseline, speedups, target, missed)


def figures_of(result: Result) -> Figures:
    case = result.case
    # Whatever the method, each master is read once and each target is written once.
    floor_bytes = (4 + 2 * case.receivers) * case.weights
    floors = [floor_bytes / bandwidth for bandwidth in result.bandwidth]
    return Figures(
        scale=case.scale,
        receivers=case.receivers,
        weights=case.weights,
        memory=result.memory,
        floor_bytes=floor_bytes,
        bandwidth=_spread(result.bandwidth) if result.bandwidth else None,
        timings={name: _timing(series, floors) for name, series in result.series.items()},
        comparisons=[
            _comparison(match, result)
            for match in MATCHES
            if match.baseline in result.series and result.series.keys() & match.forms
        ],
        skipped=result.skipped,
    )
