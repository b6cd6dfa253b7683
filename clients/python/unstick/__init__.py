"""Publish fp32 master weights to an Unstick sidecar, and load the bf16 or fp8 that it serves."""

import importlib
from typing import TYPE_CHECKING

from unstick.client import Client
from unstick.credentials import Credentials
from unstick.errors import (
    DeadlineError,
    DeniedError,
    ExhaustedError,
    NotFoundError,
    RefusedError,
    ShutOutError,
    UnavailableError,
    UnstickError,
    UnstickWarning,
    WrongWeightsError,
)
from unstick.kernels import digest, round_into
from unstick.prepared import Prepared
from unstick.publisher import Publisher
from unstick.records import (
    Counts,
    Deltas,
    EngineStatus,
    Format,
    Lag,
    LoadStages,
    Mode,
    RunStatus,
    RunSummary,
    SubscriberStatus,
    TensorInfo,
    Transport,
    Version,
)
from unstick.shard import Shard
from unstick.shared_masters import shared_copy
from unstick.stats import Alarm
from unstick.subscriber import Subscriber

# These need PyTorch, so they are imported on first use, and left out of `import *`.
if TYPE_CHECKING:
    from unstick.trainer import Bridge as Bridge
    from unstick.trainer import MasterRange as MasterRange
    from unstick.trainer import Watcher as Watcher
    from unstick.trainer import attach as attach
    from unstick.trainer import attach_masters as attach_masters
    from unstick.trainer import observe as observe
else:

    def __getattr__(name: str) -> object:
        if name in ("Bridge", "MasterRange", "Watcher", "attach", "attach_masters", "observe"):
            return getattr(importlib.import_module("unstick.trainer"), name)
        raise AttributeError(f"module 'unstick' has no attribute {name!r}")


__all__ = [
    "Alarm",
    "Client",
    "Counts",
    "Credentials",
    "DeadlineError",
    "Deltas",
    "DeniedError",
    "EngineStatus",
    "ExhaustedError",
    "Format",
    "Lag",
    "LoadStages",
    "Mode",
    "NotFoundError",
    "Prepared",
    "Publisher",
    "RefusedError",
    "RunStatus",
    "RunSummary",
    "Shard",
    "ShutOutError",
    "Subscriber",
    "SubscriberStatus",
    "TensorInfo",
    "Transport",
    "UnavailableError",
    "UnstickError",
    "UnstickWarning",
    "Version",
    "WrongWeightsError",
    "digest",
    "round_into",
    "shared_copy",
]
