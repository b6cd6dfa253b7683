"""Which contenders fit in memory together."""

from collections.abc import Sequence
from pathlib import Path

import torch

from harness import MIB

from .case import Case
from .roster import ATTACHED, CROSSING, LOCAL, MAPPED, ROSTER

GIB = 1024 * MIB


def available(case: Case) -> int:
    if case.on_gpu:
        return int(torch.cuda.mem_get_info(case.device)[0])
    return 1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0])


def _needed(case: Case, names: Sequence[str]) -> int:
    per_weight = 4 + 2 * case.receivers
    for forms, sidecars in [(LOCAL, 1), (MAPPED, 2), (CROSSING, 2)]:
        if any(name in forms for name in names):
            per_weight += 4 * sidecars  # Two versions in each.
    if any(ROSTER[name].options.get("shared") for name in names):
        per_weight += 4
    if any(name in ATTACHED for name in names):
        per_weight += 4 + 4 + 2 + 4  # Masters while they move, forward weights, and two versions.
    # The rest is processes, buckets, and the copy that measures the bandwidth.
    return per_weight * case.weights + (700 + 150 * case.receivers) * MIB


def left_out(case: Case, names: Sequence[str]) -> dict[str, str]:
    """Those that do not fit, with the reason. Further sidecars go first, then shared masters."""
    room = available(case)
    if (needed := _needed(case, names)) <= room:
        return {}
    reason = f"the case needs {needed / GIB:.1f} GiB, and {room / GIB:.1f} GiB are available"
    near = list(names)
    if any(name in LOCAL for name in names):
        near = [name for name in names if name not in ATTACHED + MAPPED + CROSSING]
    ordinary = [name for name in near if not ROSTER[name].options.get("shared")]
    kept = next((rest for rest in (near, ordinary) if _needed(case, rest) <= room), [])
    return {name: reason for name in names if name not in kept}
