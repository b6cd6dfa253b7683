"""The trainer's side: the served bits in the forward pass, and versions out to the engines."""

from unstick.trainer.bridge import Bridge
from unstick.trainer.flat import MasterBridge, MasterRange, attach_masters
from unstick.trainer.hooks import ModelBridge, attach
from unstick.trainer.options import Keywords
from unstick.trainer.watcher import Watcher, observe

__all__ = [
    "Bridge",
    "Keywords",
    "MasterBridge",
    "MasterRange",
    "ModelBridge",
    "Watcher",
    "attach",
    "attach_masters",
    "observe",
]
