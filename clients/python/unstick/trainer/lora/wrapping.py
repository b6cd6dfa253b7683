"""What both forms of LoRA share: a model's set-up, of which some tensors are not served."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from unstick.errors import RefusedError
from unstick.trainer.lora import names
from unstick.trainer.lora.peft_model import Lora
from unstick.trainer.model import ModelSetup
from unstick.trainer.pieces import Piece, Rounding, Setup


class LoraSetup(Setup):
    def __init__(self, inner: ModelSetup, lora: Lora, rounding: Rounding) -> None:
        self._inner, self._lora, self._rounding = inner, lora, rounding

    def mark(self) -> object:
        return self._inner.mark(), self._lora.scalings()

    def unrounded_mark(self) -> object:
        return self._inner.unrounded_mark()

    def release(self) -> None:
        self._inner.release()

    def begin_pass(self) -> None:
        trained = self._lora.trained
        if torch.is_grad_enabled() and (active := self._lora.active()) not in (None, trained):
            raise RefusedError(
                f"the adapter {trained!r} is served, but this pass would train {active!r}: run a "
                "reference under torch.no_grad(), or attach again to serve the other"
            )

    def _fill_as_at_first(self, pieces: Iterable[Piece]) -> None:
        """Copies that serve as a reference get the bits that their originals had at step 0."""
        rename = names.in_adapter if self._lora.form == "adapter" else names.in_base
        self._rounding.fill((replace(p, names=tuple(map(rename, p.names))) for p in pieces), 0)


@torch.no_grad()
def cast_to_nearest(pieces: Iterable[Piece]) -> None:
    for piece in pieces:
        if piece.forward is not None:
            piece.forward.copy_(piece.master)
