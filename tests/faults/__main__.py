"""Runs a job of real processes under faults, and checks its history. See docs/faults.md."""

import argparse
import os
import sys
from pathlib import Path

from faults import checker, history, sandbox
from faults.harness import Harness
from faults.limits import Demands
from faults.report import report
from faults.world import FAULT_POINTS, World
from support.sidecar import EXECUTABLE


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse():
    parser = argparse.ArgumentParser("python -m faults", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for history.jsonl and the logs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=positive, default=1000)
    parser.add_argument("--versions", type=positive, default=10_000)
    parser.add_argument("--check", action="store_true", help="only check the history that is there")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args()


def main():
    options = parse()
    demands, path = Demands(options.faults, options.versions), options.out / "history.jsonl"
    if options.inside:
        if os.getppid() != 1 or not os.path.ismount(sandbox.RUN) or any(sandbox.RUN.iterdir()):
            return "--inside is for the harness's own sandbox"
        record = history.History(path)
        Harness(World(record, options.out), record, options.seed, demands).run()
        return 0
    if not options.check:
        for needed in (EXECUTABLE, FAULT_POINTS):
            if not needed.exists():
                return f"{needed} is missing: build the targets unstick and fault_points"
        if obstacle := sandbox.obstacle():
            return f"this user cannot make the namespaces and mounts that it needs: {obstacle}"
        options.out.mkdir(parents=True, exist_ok=True)
        if code := sandbox.run([sys.executable, "-m", "faults", "--inside", *sys.argv[1:]]):
            return f"the harness ended with {code}"
    if not path.exists():
        return f"{path} is missing"
    facts = checker.Facts(history.read(path))
    verdicts = checker.check(facts, demands)
    print(report(facts, demands, verdicts))
    return int(any(verdicts.values()))


try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
