"""The table of results: the mean and the standard deviation over seeds."""

import itertools
import statistics
from collections.abc import Callable, Sequence

from .plan import ARMS, MATCHED_REWARD
from .store import Run

Figure = Callable[[Run], float | None]


def by_arm(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups = {arm: [run for run in runs if run.arm == arm] for arm in ARMS}
    return {arm: group for arm, group in groups.items() if group}


def _at(index: int, name: str, scale: float = 1) -> Figure:
    return lambda run: None if (value := run.evaluations[index][name]) is None else value * scale


def _mean_reward(run: Run) -> float:
    return statistics.fmean(one["reward"] for one in run.evaluations[1:])


def _matched_kl(run: Run) -> float | None:
    """Interpolated to where the reward first reaches MATCHED_REWARD."""
    for a, b in itertools.pairwise(run.evaluations):
        if a["reward"] < MATCHED_REWARD <= b["reward"]:
            share = (MATCHED_REWARD - a["reward"]) / (b["reward"] - a["reward"])
            return float(a["kl"] + share * (b["kl"] - a["kl"]))
    return None


def _delivered(run: Run) -> float | None:
    """bf16 masters are served as they are, so all of next to nothing would arrive."""
    return None if run.arm == "bf16-masters" else _at(-1, "update_delivered")(run)


def _mismatch(run: Run) -> float:
    return 1000 * statistics.fmean(one["k3"] for one in run.steps)


_COLUMNS: list[tuple[str, Figure, int]] = [
    ("reward, step 0", _at(0, "reward"), 3),
    ("reward, end", _at(-1, "reward"), 3),
    ("reward, mean", _mean_reward, 3),
    ("KL, end", _at(-1, "kl"), 2),
    (f"KL at reward {MATCHED_REWARD}", _matched_kl, 2),
    ("update delivered", _delivered, 3),
    ("masters moved, %", _at(-1, "master_moved", 100), 1),
    ("k3, 1e-3", _mismatch, 2),
]


def _cell(values: Sequence[float | None], digits: int) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "none"
    text = f"{statistics.fmean(known):.{digits}f}"
    if len(set(known)) > 1:
        text += f" ± {statistics.stdev(known):.{digits}f}"
    return text if len(known) == len(values) else f"{text} ({len(known)} of {len(values)})"


def table(runs: Sequence[Run]) -> str:
    rows = [["arm", "seeds", *(title for title, _, _ in _COLUMNS)]]
    for arm, group in by_arm(runs).items():
        cells = [_cell([*map(figure, group)], digits) for _, figure, digits in _COLUMNS]
        rows.append([ARMS[arm].label, str(len(group)), *cells])
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])
