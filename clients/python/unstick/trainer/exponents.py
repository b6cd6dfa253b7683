"""Which of a trainer's tensors are served in fp8, and with which exponents."""

import json
import warnings
from collections.abc import Collection, Mapping

import torch
from torch import nn

from unstick import _native
from unstick._shards import Shards
from unstick.errors import RefusedError, UnstickWarning
from unstick.layout import completed
from unstick.trainer import pretrained
from unstick.trainer.options import Options
from unstick.trainer.pieces import (
    Piece,
    Rounding,
    Setup,
    masters_of,
    matches,
    pattern_for,
    some,
    without_wrappers,
)
from unstick.trainer.ranks import Ranks
from unstick.trainer.whole_tensors import entries_of

_STREAM_SECONDS = 600


class Exponents:
    """Keeps `rounding.exponents`, which in fp8 are never empty. Making it is collective.

    Those that were neither given nor inherited hold only until the first step, since a checkpoint
    may still be loaded.
    """

    def __init__(
        self,
        setup: Setup,
        model: nn.Module | None,
        options: Options,
        rounding: Rounding,
        ranks: Ranks,
    ) -> None:
        self._setup, self._ranks, self._values = setup, ranks, rounding.exponents
        self._given = {without_wrappers(name): e for name, e in (options.exponents or {}).items()}
        self._settled = rounding.format != "fp8" or bool(self._values)
        if rounding.format != "fp8":
            return
        if not self._settled:
            self._values.update(self._least(_chosen(setup, model, options, ranks)) | self._given)
        elif options.quantize:
            chosen = _chosen(setup, model, options, ranks) | self._given.keys()
            _check_same_tensors("quantize", chosen, self._values)
        if self._settled:
            self.take(self._values | self._given, "the option exponents")
        elif not self._values:
            raise RefusedError(
                "no tensor would be served in fp8: it is for float32 matrices that are named as "
                "linear layers' weights, or whose whole names match a pattern of quantize="
            )

    def settle(self) -> bool:
        """Collective, ahead of a step. Returns whether any has changed."""
        return not self._settled and self.take(self._least(self._values) | self._given, "attach")

    def take(self, exponents: Mapping[str, int], source: str) -> bool:
        """Settles on these, which must be the same if that has happened. Returns as `settle`."""
        _check_same_tensors(source, exponents, self._values)
        changed = [name for name, e in exponents.items() if e != self._values[name]]
        if changed and self._settled:
            name = changed[0]
            raise RefusedError(
                f"{source} has other exponents than the run: that of {name} is {exponents[name]}, "
                f"not {self._values[name]}. Use another run, or attach with afresh=True"
            )
        self._values.update(exponents)
        self._settled = True
        return bool(changed)

    def _least(self, names: Collection[str]) -> dict[str, int]:
        with self._ranks.together():
            self._setup.derive()
            pieces = (piece for piece in self._setup.pieces() if piece.name in names)
            shards = Shards(masters_of(pieces), writable=False)
            _native.await_streams(shards, _STREAM_SECONDS)
            found = zip(shards.entries, _native.exponents(shards), strict=True)
            mine = [(name, exponent) for (name, _, _), exponent in found]
        # In ascending order, so that each tensor is left with its greatest.
        return dict(sorted(one for part in self._ranks.gather(mine) for one in part))


def _chosen(setup: Setup, model: nn.Module | None, options: Options, ranks: Ranks) -> set[str]:
    """Collective. The patterns are for the names that the tensors have in the checkpoint."""
    patterns = options.quantize or ranks.from_first(lambda: _left_out_by(model))
    pieces = setup.pieces()
    layout = completed(options.layout or (), (e.unchanged for e in entries_of(pieces, ranks)))
    wanted: dict[str, tuple[bool, str]] = {}
    for saved in layout:
        verdict = not saved.aliases and _native.is_quantized(saved.name, len(saved.shape), patterns)
        for part in saved.parts:
            earlier, other = wanted.setdefault(part.tensor, (verdict, saved.name))
            if earlier != verdict:
                raise RefusedError(
                    f"{other} and {saved.name} are parts of {part.tensor}, so fp8 is for both or "
                    "for neither"
                )
    mine = [(p.name, _is_rounded(p)) for p in pieces if wanted.get(p.name, (False,))[0]]
    found = dict(one for part in ranks.gather(mine) for one in part)
    if ranks.rank == 0:
        names = [saved.name for saved in layout]
        if idle := [p for p in options.quantize or () if not matches(names, [p.removeprefix("!")])]:
            _warn(f"these patterns of quantize match no tensor of the checkpoint: {some(idle)}")
        if any(found.values()) and (others := [name for name in found if not found[name]]):
            _warn(
                f"these linear layers have no float32 masters that are rounded, so they are not "
                f"served in fp8: {some(others)}. Engines must be started without them in fp8"
            )
    return {name for name, rounded in found.items() if rounded}


def _is_rounded(piece: Piece) -> bool:
    return piece.forward is not None and piece.master.dtype == torch.float32


def _warn(message: str) -> None:
    warnings.warn(message, UnstickWarning, stacklevel=2)


def _check_same_tensors(source: str, given: Collection[str], of_run: Collection[str]) -> None:
    if differing := sorted(set(given) ^ set(of_run)):
        raise RefusedError(f"{source} and the run differ on serving {some(differing)} in fp8")


def _left_out_by(model: nn.Module | None) -> list[str]:
    """Patterns for its embeddings, whatever they are called, and for what its checkpoint says."""
    if model is None:
        return []
    modules = [
        without_wrappers(f"{path}.").strip(".")
        for path, module in model.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
    ]
    patterns = [f"!{pattern_for(module)}.*" for module in modules]
    found = pretrained.pretrained_in(model)
    origin = None if found is None else pretrained.origin_of(found)
    if origin is None or not (origin / "config.json").is_file():
        return patterns
    config = json.loads((origin / "config.json").read_bytes()).get("quantization_config") or {}
    for module in config.get("modules_to_not_convert") or config.get("ignored_layers") or ():
        patterns += [f"!{pattern_for(module)}.*", f"!*.{pattern_for(module)}.*"]
    return patterns
