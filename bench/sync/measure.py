"""Tunes the contenders of one case, and then times them in turns."""

import contextlib
import gc
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch

from harness import MIB

from . import memory, receivers, weights
from .case import CORES, Case, enter, finish
from .contender import Arena, Contender, Setting
from .roster import ROSTER

HOPELESS = 1.5  # A setting this much slower than the best so far gets no second trial.
# PyTorch's idle threads spin for a while, and would take a core from whoever comes next.
PAUSE_SECONDS = 0.02

Tuned = dict[tuple[str, int], Setting]  # By contender and count of receivers.


class WrongResultError(Exception):
    pass


@dataclass
class Series:
    """A contender's figures, one for each round that it took part in."""

    setting: Setting
    seconds: list[float] = field(default_factory=list)
    stages: list[dict[str, float]] = field(default_factory=list)


@dataclass
class Result:
    case: Case
    skipped: dict[str, str]
    series: dict[str, Series] = field(default_factory=dict)
    bandwidth: list[float] = field(default_factory=list)  # Bytes read and written per second.
    memory: int = 0  # How far the available memory fell, between rounds.


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    finish(device)
    start = time.perf_counter()
    work()
    finish(device)
    return time.perf_counter() - start


def _bandwidth(pair: torch.Tensor) -> float:
    """The best of a few copies by all cores, since a floor should not be flattering."""
    torch.set_num_threads(CORES)
    return pair.nbytes / min(
        _seconds(lambda: pair[0].copy_(pair[1]), pair.device) for _ in range(3)
    )


def _set_threads(receiver: receivers.Receiver, threads: int) -> None:
    torch.set_num_threads(max(1, threads // receiver.case.receivers))


def _sample(receiver: receivers.Receiver, start: int) -> npt.NDArray[np.float32]:
    return weights.sample(receiver.targets, start).numpy()


def _turn(name: str, contender: Contender, series: Series) -> None:
    """Adds one sync of changed masters to the series, and checks it."""
    crew = contender.arena.receivers
    contender.prepare(series.setting)
    torch.set_num_threads(series.setting.threads)
    weights.change(contender.masters)
    crew.begin(_set_threads, series.setting.threads)
    crew.wait()
    time.sleep(PAUSE_SECONDS)

    series.seconds.append(_seconds(contender.sync, contender.arena.case.device))

    series.stages.append(contender.stages())
    start = random.randrange(weights.STRIDE)
    crew.begin(_sample, start)
    masters = weights.sample(contender.masters, start)
    if not all(weights.are_rounded(torch.from_numpy(one), masters) for one in crew.wait()):
        raise WrongResultError(f"{name} left weights that are not the masters, rounded")


def _fastest(name: str, contender: Contender) -> Setting:
    chosen, *others = settings = contender.settings()
    best = math.inf
    for series in map(Series, settings if others else []):
        _turn(name, contender, series)
        if not ROSTER[name].slow and series.seconds[0] < HOPELESS * best:
            _turn(name, contender, series)
        if min(series.seconds) < best:
            chosen, best = series.setting, min(series.seconds)
    return chosen


def _warm_up(name: str, contender: Contender, tuned: Tuned) -> Setting:
    """Trying every setting on a large model would take minutes, so an earlier choice stands."""
    key = name, contender.arena.case.receivers
    if key not in tuned:
        tuned[key] = _fastest(name, contender)
    for _ in range(contender.warm_ups):
        _turn(name, contender, Series(tuned[key]))
    return tuned[key]


def measure(case: Case, names: Sequence[str], executable: Path, tuned: Tuned) -> Result:
    gc.collect()  # Or the last case's masters may still take memory.
    enter(case.device)
    skipped = {name: why for name in names if (why := ROSTER[name].obstacle(case))}
    skipped |= memory.left_out(case, [name for name in names if name not in skipped])
    result = Result(case, skipped)
    order = [name for name in ROSTER if name in names and name not in skipped]
    if not order:
        return result

    room = memory.available(case)
    with contextlib.ExitStack() as stack:
        crew = stack.enter_context(receivers.started(case))
        arena = Arena(case, weights.random_masters(case), crew, executable, stack)
        # Far larger than the cache, and on a GPU long enough to hide the launch.
        pair = torch.ones(2, (1024 if case.on_gpu else 128) * MIB // 4, device=case.device)
        contenders = {name: ROSTER[name].kind(arena, **ROSTER[name].options) for name in order}
        for name, contender in contenders.items():
            result.series[name] = Series(_warm_up(name, contender, tuned))
        for number in range(case.rounds):
            result.bandwidth.append(_bandwidth(pair))
            order.reverse()  # So that nobody always follows the same neighbour.
            for name in order:
                if number < case.rounds / 2 or not ROSTER[name].slow:
                    _turn(name, contenders[name], result.series[name])
            result.memory = max(result.memory, room - memory.available(case))
    return result
