"""Runs the study, or reports on a folder of its results."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from . import store
from .launch import run_missing
from .plan import ARMS, EXPERIMENTS, SEEDS, Experiment, Plan
from .table import table


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench.study", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run", help="trains the runs that the folder lacks")
    run.add_argument("folder", type=Path)
    run.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    run.add_argument("--arms", nargs="+", choices=ARMS, default=list(ARMS))
    run.add_argument("--seeds", nargs="+", type=_positive, default=SEEDS)
    run.add_argument("--jobs", type=_positive, default=2, help="each takes a core and 6 GiB")
    run.add_argument("--model", default=Plan.model, help="makes it another plan")
    run.add_argument("--steps", type=_positive, help="makes it another plan")
    report = commands.add_parser("report", help="prints the tables of the folder's runs")
    report.add_argument("folder", type=Path)
    report.add_argument("--plot", type=Path, metavar="FILE", help="also draws them")
    report.add_argument("--effect", type=Path, metavar="FILE", help="draws the README's picture")
    return parser


def _chosen(arguments: argparse.Namespace) -> dict[str, Experiment]:
    chosen = {}
    for name in arguments.experiments:
        title, plan, arms = EXPERIMENTS[name]
        plan = replace(plan, model=arguments.model, steps=arguments.steps or plan.steps)
        if wanted := tuple(arm for arm in arms if arm in arguments.arms):
            chosen[name] = Experiment(title, plan, wanted)
    return chosen


def _report(folder: Path, picture: Path | None, effect: Path | None) -> None:
    found = {name: runs for name in EXPERIMENTS if (runs := store.read(folder / name))}
    if not found:
        raise store.StudyError(f"{folder} holds no results")
    print(
        "\n\n".join(
            f"### {EXPERIMENTS[name].title}\n\n{table(runs)}" for name, runs in found.items()
        )
    )
    if picture:
        from .plot import plot  # Only this needs matplotlib.

        plot(found, picture)
        print(f"\nThe plot is {picture}.")
    if effect:
        from .plot import plot_effect

        plot_effect(store.read(folder / "bf16"), effect)


def main() -> None:
    arguments = _parser().parse_args()
    try:
        if arguments.command == "run":
            run_missing(arguments.folder, _chosen(arguments), arguments.seeds, arguments.jobs)
        else:
            _report(arguments.folder, arguments.plot, arguments.effect)
    except (store.StudyError, OSError) as error:
        sys.exit(f"study: {error}")
    except KeyboardInterrupt:
        sys.exit("study: interrupted. The same command goes on from the finished runs")


main()
