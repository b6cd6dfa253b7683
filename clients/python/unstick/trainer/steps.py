"""Which step a model is at, and when its optimizers have completed one."""

import contextlib
from collections.abc import Callable, Sequence

from torch.optim import Optimizer

from unstick.trainer import optimizers
from unstick.trainer.options import check_count
from unstick.trainer.passes import uncompiled

# Where the optimizer's own count will not do. In a parameter group it is saved with the rest.
_COUNT = "unstick_step"


class Steps:
    """The count is `given`, or else the optimizers' own, continued if their state is cleared."""

    def __init__(self, held_by: Sequence[Optimizer], given: Callable[[], int] | None) -> None:
        self._optimizers, self._given = held_by, given
        self._stepped: set[Optimizer] = set()
        self._trained = False  # There has been a training forward pass since the last step.
        self._state_loaded = False  # Since the last step.
        self._reached = self._recorded()
        self._writes = self._writes_so_far()
        self._start: tuple[int, int | None] = (self._reached, None)

    def watch(
        self, undo: contextlib.ExitStack, *, before: Callable[[], None], after: Callable[[], None]
    ) -> None:
        """`before` comes ahead of each optimizer's step, and `after` once all have stepped."""
        self._before, self._after = before, after
        for optimizer in self._optimizers:
            undo.enter_context(optimizer.register_step_pre_hook(uncompiled(self._before_step)))
            undo.enter_context(optimizer.register_step_post_hook(uncompiled(self._after_step)))
            if self._given is None:
                undo.enter_context(optimizer.register_load_state_dict_post_hook(self._after_load))
                undo.enter_context(optimizer.register_state_dict_pre_hook(self._before_save))

    def current(self) -> int:
        if self._given is not None:
            return check_count("step()", self._given())
        # A checkpoint of step 0 is told from a cleared state by the weights that came with it.
        if (step := self._recorded()) or (
            self._state_loaded and self._writes != self._writes_so_far()
        ):
            return step
        return self._reached

    def note_training_pass(self, *, may_skip: bool) -> None:
        """With `may_skip`, a loss scaler may have left some of the optimizers out."""
        self._trained = True
        if self._stepped and may_skip:
            # Left to catch up, they would from now on complete each step halfway through the next.
            self._complete()

    @property
    def _group(self) -> dict[str, object]:
        return self._optimizers[0].param_groups[0]

    def _recorded(self) -> int:
        count = self._optimizers[0].param_groups[0].get(_COUNT)
        return int(optimizers.own_step(self._optimizers) or 0) if count is None else int(count)

    def _writes_so_far(self) -> int:
        groups = (group for one in self._optimizers for group in one.param_groups)
        return sum(parameter._version for group in groups for parameter in group["params"])

    def _after_load(self, _: Optimizer) -> None:
        self._state_loaded = True
        self._reached = self._recorded() or self._reached

    def _before_save(self, _: Optimizer) -> None:
        if (step := self.current()) != self._recorded():
            self._group[_COUNT] = step

    def _before_step(self, *_: object) -> None:
        self._before()
        if self._given is None and not self._stepped:
            self._start = self.current(), optimizers.own_step(self._optimizers)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # To make a fresh optimizer's state, PyTorch's checkpointing takes a step at rate 0.
        rehearsal = not self._trained and optimizers.is_standing_still(optimizer)
        if not rehearsal:
            self._stepped.add(optimizer)
        if len(self._stepped) == len(self._optimizers):
            self._trained = False
            self._complete()
        elif rehearsal:
            self._count(rehearsal=True)

    def _complete(self) -> None:
        self._count(rehearsal=False)
        self._stepped.clear()
        self._after()

    def _count(self, *, rehearsal: bool) -> None:
        if self._given is not None:
            return
        (step, own_before), own = self._start, optimizers.own_step(self._optimizers)
        if own is not None and _COUNT not in self._group and step == (own_before or 0):
            step = own
        else:
            # A fused optimizer is called even for a step that a loss scaler has it skip.
            step += not rehearsal and (own is None or own != own_before)
            self._group[_COUNT] = step
        self._reached, self._state_loaded, self._writes = step, False, self._writes_so_far()
