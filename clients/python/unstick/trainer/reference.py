"""A frozen model that computes as the attached one does, such as the reference of a KL term."""

import contextlib
from collections.abc import Sequence

from torch import nn

from unstick.trainer.model import Treatment
from unstick.trainer.pieces import Rounding
from unstick.trainer.plain import Plain
from unstick.trainer.setups import setup_for


def compute_as_at_step_zero(
    model: nn.Module,
    rounding: Rounding,
    keep: Sequence[str],
    keep_inputs: Sequence[str],
    undo: contextlib.ExitStack,
) -> None:
    setup = setup_for(model, rounding, keep, Treatment(), first_rank=False)
    undo.callback(setup.remove)
    setup.install()
    filled: object = None

    def refresh() -> None:
        nonlocal filled
        if (mark := (setup.mark(), list(rounding.exponents.values()))) != filled:
            setup.release()
            rounding.fill(setup.parameter_pieces(), 0)
            filled = mark

    setup.passes.on_begin = refresh
    inputs_as = rounding.dtype if isinstance(setup, Plain) else None
    setup.passes.watch(model, setup.entrances(), undo, inputs_as=inputs_as, kept_inputs=keep_inputs)
