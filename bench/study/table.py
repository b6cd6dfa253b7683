"""The table of results: the mean and the standard deviation over seeds."""

import itertools
import statistics
from collections.abc import Callable, Sequence

from .plan import ARMS
from .store import Run

Figure = Callable[[Run], float | None]


def by_arm(runs: Sequence[Run]) -> dict[str, list[Run]]:
    groups = {arm: [run for run in runs if run.arm == arm] for arm in ARMS}
    return {arm: group for arm, group in groups.items() if group}


def _at(index: int, name: str, scale: float = 1) -> Figure:
    def figure(run: Run) -> float | None:
        value: float | None = run.evaluations[index].get(name)
        return None if value is None else value * scale

    return figure


def _mean_reward(run: Run) -> float:
    return statistics.fmean(one["reward"] for one in run.evaluations[1:])


def _at_matched_reward(name: str, scale: float = 1) -> Figure:
    """Interpolated to where the reward first reaches that of the plan."""

    def figure(run: Run) -> float | None:
        matched = run.plan.matched_reward
        for a, b in itertools.pairwise(run.evaluations):
            if a["reward"] < matched <= b["reward"]:
                share = (matched - a["reward"]) / (b["reward"] - a["reward"])
                return scale * float(a[name] + share * (b[name] - a[name]))
        return None

    return figure


def _delivered(run: Run) -> float | None:
    """bf16 masters are served as they are, so all of next to nothing would arrive."""
    return None if run.arm == "bf16-masters" else _at(-1, "update_delivered")(run)


def _mismatch(run: Run) -> float:
    return 1000 * statistics.fmean(one["k3"] for one in run.steps)


def _columns(run: Run) -> list[tuple[str, Figure, int]]:
    """A figure between evaluations needs them close together."""
    matched = f"at reward {run.plan.matched_reward}"
    closely, unrelated = run.plan.evaluate_every <= 5, "kl_unrelated" in run.evaluations[0]
    columns = [
        (True, "reward, step 0", _at(0, "reward"), 3),
        (True, "reward, end", _at(-1, "reward"), 3),
        (closely, "reward, mean", _mean_reward, 3),
        (True, "KL, end", _at(-1, "kl"), 2),
        (closely, f"KL {matched}", _at_matched_reward("kl"), 2),
        (unrelated, "unrelated KL, 1e-3", _at(-1, "kl_unrelated", 1000), 1),
        (unrelated and closely, f"the same {matched}", _at_matched_reward("kl_unrelated", 1000), 1),
        (True, "update delivered", _delivered, 3),
        (not unrelated, "masters moved, %", _at(-1, "master_moved", 100), 1),
        (True, "k3, 1e-3", _mismatch, 2),
    ]
    return [(title, figure, digits) for shown, title, figure, digits in columns if shown]


def _cell(values: Sequence[float | None], digits: int) -> str:
    known = [value for value in values if value is not None]
    if not known:
        return "none"
    text = f"{statistics.fmean(known):.{digits}f}"
    if len(set(known)) > 1:
        text += f" ± {statistics.stdev(known):.{digits}f}"
    return text if len(known) == len(values) else f"{text} ({len(known)} of {len(values)})"


def table(runs: Sequence[Run]) -> str:
    columns = _columns(runs[0])
    rows = [["arm", "seeds", *(title for title, _, _ in columns)]]
    for arm, group in by_arm(runs).items():
        cells = [_cell([*map(figure, group)], digits) for _, figure, digits in columns]
        rows.append([ARMS[arm].label, str(len(group)), *cells])
    header, *body = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])
