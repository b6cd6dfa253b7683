"""The table's rows, and their targets."""

from dataclasses import dataclass

from .model import Cut

MOST_SENT = 1.1  # By all trainers, in models.
MOST_SENT_FOR_A_LATE_HOST = 0.01  # Control traffic alone.
MOST_TAKEN_IN = 1.1  # By any host, over what its engines need.


@dataclass(frozen=True)
class Row:
    title: str
    most_time: float
    """In models at link rate."""
    hosts: tuple[Cut, ...]
    """What the engines of each host want."""
    trainers: int = 1
    engines: int = 1
    """On each host."""
    sidecar_each: bool = True
    """Otherwise the engines of a host share one."""
    late: bool = False
    """What is timed is a further host's load of the current version."""
    gloo: bool = False

    @property
    def most_sent(self) -> float:
        return MOST_SENT_FOR_A_LATE_HOST if self.late else MOST_SENT


def _halves(*cuts: Cut) -> tuple[Cut, ...]:
    return tuple(cut._replace(half=half) for cut in cuts for half in (0, 1))


_WHOLE = (Cut(),)

ROWS = {
    "1-1": Row("1 to 1", 1.1, _WHOLE, gloo=True),
    "1-4": Row("1 to 4", 1.2, _WHOLE * 4, gloo=True),
    "1-8": Row("1 to 8", 1.25, _WHOLE * 8, gloo=True),
    "2-4": Row("2 to 4", 1.25, _WHOLE * 4, trainers=2, gloo=True),
    "host": Row("1 to 1 host, 4 engines, 4 sidecars", 1.15, _WHOLE, engines=4, gloo=True),
    "sidecar": Row(
        "1 to 1 host, 4 engines, 1 sidecar", 1.15, _WHOLE, engines=4, sidecar_each=False
    ),
    "parallel": Row("1 to 4, tensor-parallel halves", 1.2, _halves(Cut("tensor parallel")) * 2),
    "crossed": Row("1 to 4, row and column halves", 1.2, _halves(Cut("rows"), Cut("columns"))),
    "late": Row("1 to 4, then a late host", 1.2, _WHOLE * 4, late=True),
}
