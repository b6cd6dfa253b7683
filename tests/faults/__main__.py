"""Runs a job of real processes under faults, and checks its history. See docs/faults.md."""

import argparse
import os
import sys
import time
from pathlib import Path

from faults import checker, history, sandbox
from faults.attached import checker as attached
from faults.harness import Harness
from faults.limits import Demands
from faults.mode import MODES
from faults.report import report
from faults.world import FAULT_POINTS, World
from support import gpu
from support.sidecar import EXECUTABLE

_AT_ONCE = 2  # A job mostly waits, and uses about half a core.


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse():
    parser = argparse.ArgumentParser("python -m faults", description=__doc__)
    parser.add_argument("out", type=Path, help="each mode's history and logs go in a folder here")
    parser.add_argument("--mode", action="append", choices=MODES, help="default: all of them")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=positive, help="in each mode")
    parser.add_argument("--versions", type=positive, help="in each mode")
    parser.add_argument("--check", action="store_true", help="only check the history that is there")
    parser.add_argument("--sandboxed", choices=MODES, help=argparse.SUPPRESS)
    return parser.parse_args()


def demands_of(options, mode):
    return Demands(options.faults or mode.soak.faults, options.versions or mode.soak.versions)


def history_of(options, mode):
    return options.out / mode.name / "history.jsonl"


def play(options, mode):
    if os.getppid() != 1 or not os.path.ismount(sandbox.RUN) or any(sandbox.RUN.iterdir()):
        return "--sandboxed is for the harness's own sandbox"
    path = history_of(options, mode)
    record = history.History(path)
    demands = demands_of(options, mode)
    if mode.attached:
        from faults.attached.job import Job  # Only this needs PyTorch.

        Job(record, path.parent, options.seed, demands).run()
    else:
        Harness(World(record, path.parent, mode), record, options.seed, demands).run()
    return 0


def play_all(options, modes):
    """The exit code of each one's sandbox."""
    command, sandboxes = [sys.executable, "-m", "faults", *sys.argv[1:], "--sandboxed"], {}
    for mode in modes:
        while sum(one.poll() is None for one in sandboxes.values()) >= _AT_ONCE:
            time.sleep(0.2)
        history_of(options, mode).parent.mkdir(parents=True, exist_ok=True)
        sandboxes[mode] = sandbox.start([*command, mode.name])
    return {mode: one.wait() for mode, one in sandboxes.items()}


def judge(options, mode, code):
    """The report, and whether the mode has passed."""
    path, demands = history_of(options, mode), demands_of(options, mode)
    if code:
        return f"FAILED: the harness ended with {code}", False
    if not path.exists():
        return f"FAILED: {path} is missing", False
    facts = checker.Facts(history.read(path))
    check, describe = (
        (attached.check, attached.report) if mode.attached else (checker.check, report)
    )
    verdicts = check(facts, demands)
    return describe(facts, demands, verdicts), not any(verdicts.values())


def main():
    options = parse()
    if options.sandboxed:
        return play(options, MODES[options.sandboxed])
    modes = [mode for name, mode in MODES.items() if name in (options.mode or MODES)]
    if not options.mode and not gpu.LIBRARY.exists():
        print("Skipped: the modes on the GPU double, which needs the CUDA toolkit and nccl.h.\n")
        modes = [mode for mode in modes if not mode.on_double]
    codes = {}
    if not options.check:
        double = [gpu.LIBRARY] if any(mode.on_double for mode in modes) else []
        for needed in (EXECUTABLE, FAULT_POINTS, *double):
            if not needed.exists():
                return f"{needed} is missing: build the target {needed.stem.removeprefix('lib')}"
        if obstacle := sandbox.obstacle():
            return f"this user cannot make the namespaces and mounts that it needs: {obstacle}"
        codes = play_all(options, modes)
    failed = []
    for mode in modes:
        text, passed = judge(options, mode, codes.get(mode))
        print(f"## {mode.name}\n\n{text}\n", flush=True)
        if not passed:
            failed.append(mode.name)
    return f"FAILED: {', '.join(failed)}" if failed else 0


try:
    sys.exit(main())
except KeyboardInterrupt:
    sys.exit(130)
