"""`lora="merged"`: the masters are the base plus the adapter, and the model is served whole."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from unstick.errors import RefusedError
from unstick.trainer.lora import names
from unstick.trainer.lora.merge import Update
from unstick.trainer.lora.peft_model import Lora
from unstick.trainer.lora.wrapping import LoraSetup, cast_to_nearest
from unstick.trainer.model import ModelSetup
from unstick.trainer.pieces import Piece, Rounding
from unstick.trainer.ranks import Ranks


def is_served(name: str) -> bool:
    return not name.startswith(names.PREFIX)


def _is_factor(piece: Piece) -> bool:
    return names.adapter_of(piece.name) is not None and ".modules_to_save." not in piece.name


class Factors:
    """Each layer's A and B, whole on every rank. Making it is collective."""

    def __init__(self, lora: Lora, pieces: Sequence[Piece], ranks: Ranks) -> None:
        self._lora, self._ranks = lora, ranks
        (self.sharded,) = ranks.any(not all(p.is_whole for p in pieces if _is_factor(p)))

    def updates(self, pieces: Sequence[Piece], adapter: str) -> dict[str, Update]:
        """By the weight that each is for. It is collective if the factors are sharded."""
        mine = [p for p in pieces if _is_factor(p) and names.adapter_of(p.name) == adapter]
        wholes = self._gathered(mine) if self.sharded else [p.master.view(p.shape) for p in mine]
        found = {
            names.in_adapter(name): whole
            for piece, whole in zip(mine, wholes, strict=True)
            for name in piece.names
        }
        updates = {}
        for name, layer in self._lora.layers.items():
            path, scaling = names.PREFIX + name.removesuffix("weight"), layer.scaling.get(adapter)
            if (a := found.get(f"{path}lora_embedding_A")) is not None:
                updates[name] = Update(a.T, found[f"{path}lora_embedding_B"].T, scaling)
            elif (a := found.get(f"{path}lora_A.weight")) is not None:
                b = found[f"{path}lora_B.weight"]
                updates[name] = Update(*((a.T, b.T) if layer.fan_in_fan_out else (b, a)), scaling)
        return updates

    def _gathered(self, pieces: Sequence[Piece]) -> list[torch.Tensor]:
        sizes = [torch.Size(piece.shape).numel() for piece in pieces]
        flat = torch.zeros(sum(sizes), dtype=torch.float32, device="cpu")
        wholes = [
            part.view(p.shape) for p, part in zip(pieces, torch.split(flat, sizes), strict=True)
        ]
        for piece, whole in zip(pieces, wholes, strict=True):
            piece.place_in(whole).copy_(piece.master)
        self._ranks.combine(flat)
        return wholes


def _check(pieces: Sequence[Piece], lora: Lora, served: torch.dtype) -> None:
    ties = {frozenset(piece.names) for piece in pieces if all(map(is_served, piece.names))}
    for piece in pieces:
        tie = frozenset(map(names.in_base, piece.names))
        adapted = not tie.isdisjoint(lora.layers)
        if len(tie) > 1 and not _is_factor(piece) and (adapted or tie not in ties):
            raise RefusedError(
                f"{' and '.join(sorted(tie))} are tied, but the adapter would make them differ, "
                "and engines would go on tying them: leave them out of the adapter, put both in "
                "modules_to_save with ensure_weight_tying=True, or untie them in the base"
            )
        if piece.name in lora.layers and piece.forward is None:
            raise RefusedError(
                f"{piece.name} is used as it is stored, in {piece.master.dtype}, so it cannot take "
                f"the merge in {served}: load the base in float32, and do not keep this weight"
            )


class MergedSetup(LoraSetup):
    """Making it is collective."""

    def __init__(
        self,
        inner: ModelSetup,
        lora: Lora,
        rounding: Rounding,
        ranks: Ranks,
        undo: contextlib.ExitStack,
    ) -> None:
        super().__init__(inner, lora, rounding)
        pieces = inner.pieces()
        with ranks.together():
            _check(pieces, lora, rounding.dtype)
        self._factors = Factors(lora, pieces, ranks)
        self.derives_together = self._factors.sharded
        self._masters: dict[str, torch.Tensor] = {}
        self._aside = False  # The forward memory holds another adapter's merge, or the base.
        for layer in lora.layers.values():
            _leave_only_gradients(layer, undo)

    def pieces(self) -> list[Piece]:
        return [
            replace(piece, master=self._master_for(piece))
            if piece.name in self._lora.layers
            else piece
            for piece in self._inner.pieces()
            if is_served(piece.name)
        ]

    def derive(self) -> None:
        pieces = self._inner.pieces()
        updates = self._factors.updates(pieces, self._lora.trained)
        for piece in pieces:
            if piece.name in self._lora.layers:
                _merge(piece, updates.get(piece.name), self._master_for(piece))
        cast_to_nearest(filter(_is_factor, pieces))
        self._fill_as_at_first(p for p in pieces if not (is_served(p.name) or _is_factor(p)))

    def begin_pass(self) -> None:
        """A reference policy is the model with its adapter turned off, or with another."""
        super().begin_pass()
        if (active := self._lora.active()) == self._lora.trained:
            return
        self._aside, pieces = True, self._inner.pieces()
        self.release()
        updates = {} if active is None else self._factors.updates(pieces, active)
        for piece in pieces:
            if piece.name in self._lora.layers:
                master = torch.empty_like(self._master_for(piece))
                _merge(piece, updates.get(piece.name), master)
                self._fill_as_at_first([_unnoticed(replace(piece, master=master))])

    def end_pass(self, step: int) -> None:
        # At once, since the backward pass of an earlier forward pass may still be to come.
        if self._aside:
            self.release()
            adapted = (piece for piece in self.pieces() if piece.name in self._lora.layers)
            self._rounding.fill(map(_unnoticed, adapted), step)
            self._aside = False

    def _master_for(self, piece: Piece) -> torch.Tensor:
        base, old = piece.master, self._masters.get(piece.name)
        if old is None or (old.device, old.shape) != (base.device, base.shape):
            with torch.inference_mode(False):
                old = torch.zeros(base.shape, dtype=torch.float32, device=base.device)
            self._masters[piece.name] = old
        return old


def _unnoticed(piece: Piece) -> Piece:
    """Autograd would refuse a backward pass through memory that was written, even if restored."""
    return replace(piece, forward=piece.served.data)


def _merge(piece: Piece, update: Update | None, out: torch.Tensor) -> None:
    if update is None:
        out.copy_(piece.master)
        return
    for (box, base), (_, part) in zip(piece.boxes(piece.master), piece.boxes(out), strict=True):
        update.add(base, box, part)


def _leave_only_gradients(layer: Any, undo: contextlib.ExitStack) -> None:  # noqa: ANN401
    """The base layer computes with the merge, so PEFT's branch must add zero to its output."""
    # A deep copy of the model carries these hooks too, so they check whose they are.
    ours = {layer, *layer.lora_A.values(), *layer.lora_B.values()}

    def cut_input(module: nn.Module, args: tuple[torch.Tensor, ...]) -> object:
        return (args[0].detach(),) if module in ours else None

    def add_zero(module: nn.Module, _: object, output: torch.Tensor) -> torch.Tensor:
        return output - output.detach() if module in ours else output

    def embed(module: nn.Module, args: tuple[object, ...], output: torch.Tensor) -> torch.Tensor:
        if module not in ours:
            return output
        served: torch.Tensor = layer.base_layer(*args)
        return served + (output - output.detach())

    def refuse_mixing(module: nn.Module, _: object, kwargs: dict[str, object], __: object) -> None:
        if module in ours and kwargs.get("adapter_names") is not None:
            raise RefusedError(
                'with lora="merged" a pass has one adapter: in place of adapter_names, use '
                "set_adapter() or disable_adapter()"
            )

    # Not ahead of the layer, where PEFT's own hook has yet to add that argument.
    undo.enter_context(layer.register_forward_hook(refuse_mixing, with_kwargs=True))
    for a, b in zip(layer.lora_A.values(), layer.lora_B.values(), strict=True):
        undo.enter_context(a.register_forward_pre_hook(cut_input))
        undo.enter_context(b.register_forward_hook(add_zero))
    if layer.lora_embedding_A:
        undo.enter_context(layer.register_forward_hook(embed))
