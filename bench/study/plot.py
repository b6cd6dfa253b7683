"""The plot: a line for each arm's mean, in a band from its lowest seed to its highest."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from .plan import ARMS, EXPERIMENTS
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
    "fp8-own": ("#CC79A7", "--"),
    "fp8-nearest": ("#D55E00", "-"),
    "fp8-stochastic": ("#0072B2", "-."),
    "fp8-held": ("#009E73", ":"),
}

_EFFECT = {"fp32": "fp32", "nearest": "bf16, the usual cast", "stochastic": "bf16, Unstick"}

Values = NDArray[np.float64]


def _evaluated(runs: Sequence[Run], name: str) -> Values:
    """A row for each seed. What is undefined becomes NaN, which is not drawn."""
    return np.array([[one[name] for one in run.evaluations] for run in runs], dtype=np.float64)


def _draw(axes: Axes, arm: str, x: Values, y: Values) -> None:
    colour, dashes = _STYLES[arm]
    axes.plot(x, y.mean(0), color=colour, linestyle=dashes, label=ARMS[arm].label)
    axes.fill_between(x, y.min(0), y.max(0), color=colour, alpha=0.15, linewidth=0)


def _panel(axes: Axes, title: str, arms: Mapping[str, Sequence[Run]]) -> None:
    for arm, group in arms.items():
        _draw(axes, arm, _evaluated(group, "step")[0], _evaluated(group, "reward"))
    axes.set(title=title, xlabel="step", ylabel="held-out reward", ylim=(0, 1))
    axes.margins(x=0)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def plot_effect(runs: Sequence[Run], path: Path) -> None:
    """The README's picture: the usual cast beside stochastic rounding and fp32."""
    figure = Figure(figsize=(6.4, 3), layout="constrained")
    axes = figure.add_subplot()
    arms = {arm: group for arm, group in by_arm(runs).items() if arm in _EFFECT}
    _panel(axes, "GRPO on SmolLM2-135M-Instruct, by what is served", arms)
    axes.legend(axes.lines, [_EFFECT[arm] for arm in arms], frameon=False, loc="upper left")
    figure.savefig(path, dpi=90)


def plot(experiments: Mapping[str, Sequence[Run]], path: Path) -> None:
    """A panel of the reward for each experiment."""
    figure = Figure(figsize=(12, 7.5), layout="constrained")
    for number, (name, runs) in enumerate(experiments.items(), 1):
        axes = figure.add_subplot(2, 3, number)
        _panel(axes, EXPERIMENTS[name].title, by_arm(runs))
        many = len(axes.lines) > 4
        where = "lower center" if many else "upper left"
        axes.legend(frameon=False, fontsize=6 if many else 7, loc=where, ncols=1 + many)
    figure.savefig(path, dpi=90)
