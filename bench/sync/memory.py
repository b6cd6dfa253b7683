"""Which contenders fit in memory together."""

from collections.abc import Sequence
from pathlib import Path

import torch

from harness import MIB

from .case import Case
from .roster import CROSSING, LOCAL, ROSTER

GIB = 1024 * MIB


def available(case: Case) -> int:
    if case.on_gpu:
        return int(torch.cuda.mem_get_info(case.device)[0])
    return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])


def _needed(case: Case, names: Sequence[str]) -> int:
    per_weight = 4 + 2 * case.receivers
    if any(name in LOCAL + CROSSING for name in names):
        per_weight += 4  # The sidecar's two versions.
    if any(ROSTER[name].options.get("shared") for name in names):
        per_weight += 4
    # The rest is processes, buckets, and the copy that measures the bandwidth.
    return per_weight * case.weights + (700 + 150 * case.receivers) * MIB


def left_out(case: Case, names: Sequence[str]) -> dict[str, str]:
    """Those that do not fit, with the reason. The second set of masters is the first to go."""
    room = available(case)
    if (needed := _needed(case, names)) <= room:
        return {}
    reason = f"the case needs {needed / GIB:.1f} GiB, and {room / GIB:.1f} GiB are available"
    rest = [name for name in names if not ROSTER[name].options.get("shared")]
    kept = rest if _needed(case, rest) <= room else []
    return {name: reason for name in names if name not in kept}
