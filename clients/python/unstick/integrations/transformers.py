"""Any transformers Trainer: `attach(trainer)` or `observe(trainer)`, before `trainer.train()`."""

from typing import TYPE_CHECKING, Any

from unstick.integrations import trl
from unstick.integrations._trainer import AttachCallback, ObserveCallback
from unstick.trainer import Keywords

if TYPE_CHECKING:
    from transformers import Trainer
    from typing_extensions import Unpack


def attach(trainer: "Trainer", **keywords: "Unpack[Keywords]") -> AttachCallback:
    """Makes `trainer` compute with the served weights, and log the figures and alarms.

    It takes the options of `unstick.attach`. A TRL trainer also generates with those weights.
    """
    return trl.attach(trainer, **keywords)


def observe(trainer: "Trainer", **keywords: Any) -> ObserveCallback:  # noqa: ANN401
    """Makes `trainer` log the figures and alarms of its own cast, and changes no bit of training.

    It takes the options of `unstick.observe`.
    """
    if trl.merges_by_itself(trainer):
        keywords.setdefault("lora", "merged")
    callback = ObserveCallback(trainer, keywords)
    trainer.add_callback(callback)
    return callback
