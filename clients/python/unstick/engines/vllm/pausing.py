"""Importing this keeps vLLM paused while it holds weights that Unstick did not load.

That is from its start, and after a sleep that discarded them. Requests wait in the queue, and the
coordinator resumes the engine after the next load.
"""

from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

_create, _sleep, _wake_up = Scheduler.__init__, EngineCore.sleep, EngineCore.wake_up


def _create_paused(scheduler: Scheduler, *args: Any, **kwargs: Any) -> None:  # noqa: ANN401
    _create(scheduler, *args, **kwargs)
    scheduler.set_pause_state(PauseState.PAUSED_ALL)


def _note_sleep(core: EngineCore, level: int = 1, *args: Any, **kwargs: Any) -> object:  # noqa: ANN401
    if level >= 2:
        core.unstick_discarded = True
    return _sleep(core, level, *args, **kwargs)


def _wake_up_paused(
    core: EngineCore, tags: object = None, *args: object, **kwargs: object
) -> object:
    # The coordinator asks for this after a load, which may come while the KV cache still sleeps.
    if tags == ["scheduling"]:
        core.unstick_discarded = False
    result = _wake_up(core, tags, *args, **kwargs)
    if not core.model_executor.is_sleeping and vars(core).pop("unstick_discarded", False):
        core.scheduler.set_pause_state(PauseState.PAUSED_ALL)
    return result


Scheduler.__init__ = _create_paused
EngineCore.sleep, EngineCore.wake_up = _note_sleep, _wake_up_paused
