"""Publish fp32 master weights to an Unstick sidecar, and load the bf16 that it serves."""

from unstick.client import Client
from unstick.errors import (
    DeadlineError,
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
from unstick.publisher import Publisher
from unstick.records import (
    Counts,
    Mode,
    RunStatus,
    SubscriberStatus,
    TensorInfo,
    Transport,
    Version,
)
from unstick.shard import Shard
from unstick.subscriber import Subscriber

__all__ = [
    "Client",
    "Counts",
    "DeadlineError",
    "ExhaustedError",
    "Mode",
    "NotFoundError",
    "Publisher",
    "RefusedError",
    "RunStatus",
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
]
