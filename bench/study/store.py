"""A results folder: one JSON file for each finished run, with the plan that it followed."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from .plan import Plan


class StudyError(Exception):
    pass


@dataclass
class Run:
    plan: Plan
    arm: str
    seed: int
    machine: dict[str, str]
    steps: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]


def write(folder: Path, run: Run) -> None:
    """The file appears whole or not at all."""
    path = folder / f"{run.arm}-{run.seed}.json"
    partial = path.with_suffix(".partial")
    with partial.open("w") as file:
        print(json.dumps(asdict(run)).replace('{"step":', '\n{"step":'), file=file, flush=True)
        os.fsync(file.fileno())
    partial.replace(path)


def read(folder: Path, plan: Plan | None = None) -> list[Run]:
    """Refuses runs that did not follow `plan`, or without one, not all the same plan."""
    runs = []
    for path in sorted(folder.glob("*.json")):
        try:
            fields = json.loads(path.read_text())
            run = Run(**fields | {"plan": Plan(**fields["plan"])})
        except (ValueError, TypeError, KeyError) as error:
            raise StudyError(f"{path} is not a result of this study: {error!r}") from error
        plan = plan or run.plan
        for key, wanted in asdict(plan).items():
            if (found := getattr(run.plan, key)) != wanted:
                raise StudyError(
                    f"{path} is from another plan: it has {key} = {found}, not {wanted}. "
                    "Give each plan a folder of its own"
                )
        runs.append(run)
    return runs
