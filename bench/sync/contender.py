"""What a contender is given, and what it must do."""

import abc
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from harness import MIB

from .case import CORES, Case
from .receivers import Receivers
from .weights import Weights

T = TypeVar("T")


@dataclass(frozen=True)
class Arena:
    """What the contenders of one case share. `stack` is closed when the case ends."""

    case: Case
    masters: Weights
    receivers: Receivers
    executable: Path
    stack: contextlib.ExitStack
    _made: dict[object, Any] = field(default_factory=dict)

    def only(self, make: Callable[["Arena"], T]) -> T:
        """What `make` gave the first contender that asked."""
        if make not in self._made:
            self._made[make] = make(self)
            self.stack.callback(self._made.pop, make)
        made: T = self._made[make]
        return made


@dataclass(frozen=True)
class Setting:
    threads: int = 1  # PyTorch's in the trainer. The receivers share as many.
    bucket: int = 0  # In bytes of bf16.
    overlap: bool = True  # Whether the next is cast while one travels.


def grid(case: Case, *, cpu: tuple[int, ...], gpu: tuple[int, ...]) -> list[Setting]:
    """Each of these bucket sizes, in MiB, with each count of threads that is worth trying."""
    threads = [1] if case.on_gpu else sorted({1, max(1, CORES // 2), CORES})
    return [Setting(n, size * MIB) for size in (gpu if case.on_gpu else cpu) for n in threads]


class Contender(abc.ABC):
    warm_ups = 1

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.masters = arena.masters

    @staticmethod
    def obstacle(case: Case) -> str | None:
        """Why it cannot do this job, if it cannot."""
        return None

    def settings(self) -> list[Setting]:
        """The fastest of them is used."""
        return [Setting()]

    def prepare(self, setting: Setting) -> None:
        """Comes before each `sync`, and is not timed."""
        self.setting = setting

    @abc.abstractmethod
    def sync(self) -> None:
        """Returns once every receiver has said that its targets hold the masters."""

    def stages(self) -> dict[str, float]:
        """The seconds that the last `sync` spent in each."""
        return {}
