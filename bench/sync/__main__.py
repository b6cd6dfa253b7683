"""Times Unstick beside the alternatives, and fails if it misses a target.

By default: scale 1 with 1, 2 and 4 receivers, and scale 10 with one, which takes 19 GiB.
"""

import argparse
import json
import math
import os
import sys
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

import unstick
from harness import EXECUTABLE

from .case import CORES, Case
from .figures import Figures, figures_of
from .measure import Tuned, WrongResultError, measure
from .roster import CPU_DEFAULT, GPU_DEFAULT, ROSTER
from .table import text_of


def _count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def _scale(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("must be above 0")
    return float(text)


def _device(text: str) -> torch.device:
    if text != "cpu" and text not in (f"cuda:{n}" for n in range(torch.cuda.device_count())):
        raise argparse.ArgumentTypeError("must be cpu, or cuda:N for a GPU that is there")
    return torch.device(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.sync", description=__doc__)
    add = parser.add_argument
    add("--scale", nargs="+", type=_scale, default=[1, 10], help="times SmolLM2-135M")
    add("--receivers", nargs="+", type=_count, help="default: 1 2 4, or 1 above scale 1")
    add("--rounds", type=_count, help="default: 5, or 3 above scale 1")
    add("--contenders", nargs="+", choices=ROSTER, metavar="NAME", help=", ".join(ROSTER))
    add("--device", type=_device, default="cpu", help="the trainer's: cpu or cuda:N")
    add("--receiver-device", type=_device, help="default: the trainer's")
    add("--executable", type=Path, default=EXECUTABLE, help="the sidecars'")
    add("--json", type=Path, metavar="FILE", help="also gets the figures, and every round's time")
    arguments = parser.parse_args()
    arguments.receiver_device = arguments.receiver_device or arguments.device
    if arguments.receiver_device.type != arguments.device.type:
        parser.error("the devices must both be GPUs, or both the CPU")
    return arguments


def _cases(arguments: argparse.Namespace) -> list[Case]:
    devices = arguments.device, arguments.receiver_device
    return [
        Case(scale, receivers, arguments.rounds or (3 if scale > 1 else 5), *devices)
        for scale in arguments.scale
        for receivers in arguments.receivers or ([1] if scale > 1 else [1, 2, 4])
    ]


def main() -> bool:
    arguments = _arguments()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Such as that shared masters are copied after all, which would put a figure in the wrong row.
    warnings.simplefilter("error", unstick.UnstickWarning)
    warnings.filterwarnings("ignore", "another job is still")  # The contenders take turns on a run.
    on_gpu = arguments.device.type == "cuda"
    names = arguments.contenders or (GPU_DEFAULT if on_gpu else CPU_DEFAULT)
    hardware = torch.cuda.get_device_name(arguments.device) if on_gpu else f"{CORES} cores"
    machine = f"{hardware}, PyTorch {torch.__version__}"
    print(f"On {machine}.", flush=True)
    tuned: Tuned = {}
    done: list[Figures] = []
    for case in _cases(arguments):
        done.append(figures_of(measure(case, names, arguments.executable, tuned)))
        print(f"\n{text_of(done[-1])}", flush=True)
        if arguments.json:
            report = {"machine": machine, "cases": [asdict(one) for one in done]}
            arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    return any(one.missed for figures in done for one in figures.comparisons)


try:
    sys.exit(main())
except WrongResultError as error:
    sys.exit(f"sync: {error}")
