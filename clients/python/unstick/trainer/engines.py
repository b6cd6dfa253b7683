"""Which engines the trainer is still waiting for."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from unstick.records import EngineStatus, RunStatus, SubscriberStatus
from unstick.trainer.channel import SUBSCRIBER


class Laggard(NamedTuple):
    who: str
    reached: int
    """The last version that it is known to have loaded, or 0."""
    why: str
    registered: bool = False

    def __str__(self) -> str:
        return f"{self.who}, which {self.why}"


def _subscribers(status: RunStatus) -> list[SubscriberStatus]:
    """A registered engine's ranks are left out: they may have loaded what it does not serve."""
    others = {SUBSCRIBER, *(engine.name for engine in status.engines)}
    return [one for one in status.subscribers if one.connected and one.name not in others]


def _held_by(engine: EngineStatus) -> int:
    return (engine.serving or 0) if engine.state == "serving" else 0


def _holds(version: int | None) -> str:
    return "holds no version" if version is None else f"holds version {version}"


def _why(engine: EngineStatus) -> str:
    states = {"serving": _holds(engine.serving), "failed": "has failed"}
    state = states.get(engine.state, f"is {engine.state}")
    if engine.error:
        return f"{state} ({engine.error})"
    # A failed engine is updating again whenever it is retried.
    if engine.state == "updating" and engine.last_fault:
        return f"{state} (its last fault: {engine.last_fault})"
    return state


def laggards(status: RunStatus, needed: int, count: int = 1) -> list[Laggard]:
    """Those that are awake and hold less than version `needed`.

    One that asks for versions by number is left out, unless it is needed to make `count` engines.
    """
    subscribers = _subscribers(status)
    followers = [one for one in subscribers if not one.by_number]
    if len(status.engines) + _count_whole(followers) >= max(count, 1):
        subscribers = followers
    return [
        Laggard(f"engine {engine.name}", engine.serving or 0, _why(engine), registered=True)
        for engine in status.engines
        if engine.state != "asleep" and _held_by(engine) < needed
    ] + [
        Laggard(
            f"{one.name or 'an unnamed engine'} rank {one.rank}", one.held or 0, _holds(one.held)
        )
        for one in subscribers
        if (one.held or 0) < needed
    ]


def count_engines(status: RunStatus) -> int:
    """The registered ones, and others with all their ranks connected, which may share a name."""
    return len(status.engines) + _count_whole(_subscribers(status))


def _count_whole(subscribers: Iterable[SubscriberStatus]) -> int:
    ranks: dict[str, list[int]] = {}
    sizes: dict[str, int] = {}
    for one in subscribers:
        ranks.setdefault(one.name, []).append(one.rank)
        sizes[one.name] = one.world_size
    whole = (min(ranks[name].count(r) for r in range(size)) for name, size in sizes.items())
    return sum(whole)


def excuse(
    behind: Iterable[Laggard], excused: Mapping[str, int], *, too_late: bool
) -> tuple[list[Laggard], dict[str, int]]:
    """Who is waited for, and who is excused from now on, with the version that each is stuck at.

    One that has cost a whole timeout is not waited for again until it loads a later version.
    """
    awaited: list[Laggard] = []
    stuck: dict[str, int] = {}
    for one in sorted(behind):
        if one.reached <= excused.get(one.who, -1):
            stuck[one.who] = excused[one.who]
        else:
            awaited.append(one)
            if too_late:
                stuck[one.who] = one.reached
    return awaited, stuck
