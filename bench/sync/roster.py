"""The contenders by name, and how much faster than them Unstick must be."""

import importlib.util
from dataclasses import dataclass, field
from typing import Any

from .bridge import Attached, Crossing, Local, Mapped
from .broadcast import Packed, PerTensor
from .case import Case
from .checkpoint import CheckpointEngine
from .contender import Contender
from .handover import Ipc, Safetensors
from .packing import eager_stochastic, torchao_stochastic


@dataclass(frozen=True)
class Entry:
    kind: type[Contender]
    options: dict[str, Any] = field(default_factory=dict)
    package: str = "torch"
    slow: bool = False  # Then it has only the first half of the rounds.

    def obstacle(self, case: Case) -> str | None:
        if importlib.util.find_spec(self.package) is None:
            return f"{self.package} is not installed"
        if case.on_gpu and self.options.get("shared"):
            return "shared masters are in host memory"
        return self.kind.obstacle(case)


# In the order of a round. Forms of Unstick that share a run are neighbours.
ROSTER = {
    "per-tensor": Entry(PerTensor),
    "packed": Entry(Packed),
    "unstick": Entry(Local),
    "unstick-shared": Entry(Local, {"shared": True}),
    "unstick-attach": Entry(Attached),
    "unstick-mapped": Entry(Mapped),
    "unstick-shared-mapped": Entry(Mapped, {"shared": True}),
    "unstick-crossing": Entry(Crossing),
    "unstick-shared-crossing": Entry(Crossing, {"shared": True}),
    "safetensors": Entry(Safetensors, package="safetensors"),
    "eager-stochastic": Entry(Packed, {"pack": eager_stochastic}, slow=True),
    "torchao-packed": Entry(Packed, {"pack": torchao_stochastic}, "torchao", slow=True),
    "ipc": Entry(Ipc),
    "torchao-ipc": Entry(Ipc, {"pack": torchao_stochastic}, "torchao", slow=True),
    "checkpoint-engine": Entry(CheckpointEngine, package="checkpoint_engine"),
}
LOCAL = ("unstick-shared", "unstick")
ATTACHED = ("unstick-attach",)
# On the CPU `attach` has its masters read in place, as these first forms have.
MAPPED = ("unstick-shared-mapped", "unstick-mapped")
CROSSING = ("unstick-shared-crossing", "unstick-crossing")
CPU_DEFAULT = ["per-tensor", "packed", "safetensors", "eager-stochastic"]
CPU_DEFAULT += [*LOCAL, *ATTACHED, *MAPPED, *CROSSING]
GPU_DEFAULT = ["packed", "torchao-packed", "ipc", "torchao-ipc", "checkpoint-engine"]
GPU_DEFAULT += ["unstick", "unstick-crossing"]


@dataclass(frozen=True)
class Match:
    baseline: str
    forms: tuple[str, ...]
    target: float | None = None  # On the CPU, for the first form: the one that users get.


MATCHES = [
    Match("per-tensor", ATTACHED + LOCAL, 3),
    Match("packed", ATTACHED + LOCAL, 1.5),
    Match("safetensors", ATTACHED + LOCAL, 3),
    Match("eager-stochastic", ATTACHED + LOCAL, 8),
    Match("packed", MAPPED, 1),
    Match("packed", CROSSING, 1),
    Match("torchao-packed", CROSSING),
    Match("ipc", LOCAL),
    Match("torchao-ipc", LOCAL),
    Match("checkpoint-engine", LOCAL),
]
