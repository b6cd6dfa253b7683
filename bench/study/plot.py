"""The plot: a line for each arm's mean, in a band from its lowest seed to its highest."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .plan import ARMS
from .store import Run
from .table import by_arm

# Okabe and Ito's colours. Several arms may coincide, so their dashes differ too.
_STYLES = {
    "fp32": ("#000000", "-"),
    "fp16": ("#56B4E9", "--"),
    "nearest": ("#D55E00", "-"),
    "raised": ("#E69F00", "--"),
    "stochastic": ("#0072B2", "-."),
    "held": ("#009E73", ":"),
    "rollouts-only": ("#CC79A7", "-"),
    "bf16-masters": ("#888888", "--"),
}

Values = NDArray[np.float64]


def _evaluated(runs: Sequence[Run], name: str) -> Values:
    """A row for each seed. What is undefined becomes NaN, which is not drawn."""
    return np.array([[one[name] for one in run.evaluations] for run in runs], dtype=np.float64)


def _mismatch(runs: Sequence[Run], ends: Values) -> Values:
    """Over the steps since the evaluation before."""
    k3 = np.array([[one["k3"] for one in run.steps] for run in runs])
    pooled: Values = np.add.reduceat(k3, ends[:-1].astype(int), axis=1) / np.diff(ends)
    return pooled


def _draw(axes: Axes, arm: str, x: Values, y: Values) -> None:
    colour, dashes = _STYLES[arm]
    axes.plot(x, y.mean(0), color=colour, linestyle=dashes, label=ARMS[arm].label)
    axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)


def plot(runs: Sequence[Run], path: Path) -> None:
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    reward, kl, delivered, mismatch = panels = [figure.add_subplot(2, 2, n) for n in (1, 2, 3, 4)]
    for arm, group in by_arm(runs).items():
        steps = _evaluated(group, "step")[0]
        _draw(reward, arm, steps, _evaluated(group, "reward"))
        _draw(kl, arm, steps, _evaluated(group, "kl"))
        if arm != "bf16-masters":  # It serves its masters, so all of next to nothing arrives.
            _draw(delivered, arm, steps, _evaluated(group, "update_delivered"))
        _draw(mismatch, arm, steps[1:], 1000 * _mismatch(group, steps))
    titles = ["Held-out reward", "KL from the start, nats", "Update delivered", "Mismatch k3, 1e-3"]
    for axes, title in zip(panels, titles, strict=True):
        axes.set(title=title, xlabel="step", xlim=(0, runs[0].plan.steps))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    mismatch.set_yscale("symlog", linthresh=0.01)
    mismatch.set_ylim(bottom=-0.002)
    legend = reward.get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
