"""A 16-bit model with separate fp32 masters, as Megatron and DeepSpeed keep them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

import torch
from torch import nn

from unstick.errors import RefusedError
from unstick.trainer.bridge import Bridge
from unstick.trainer.geometry import boxes_of_range
from unstick.trainer.joining import Terms, terms_of
from unstick.trainer.marks import mark_of_values
from unstick.trainer.options import Keywords, Options, check_count, options_of
from unstick.trainer.pieces import Piece, Setup, matches, without_wrappers
from unstick.trainer.ranks import Ranks

if TYPE_CHECKING:
    from typing_extensions import Unpack


@dataclass(frozen=True, eq=False)
class MasterRange:
    """A run of a parameter's elements, in row-major order, that this rank updates.

    Args:
        name, shape: The whole tensor's, as in a checkpoint.
        master: The fp32 values, contiguous.
        forward: The contiguous memory of the model that they are copied to: bf16, or fp16 in that
            mode. With None, `master` is published as it is, as buffers and fp32 parameters must be.
        start: The index of the first element.
        within: Under tensor parallelism, the offset and extent of this rank's box of the tensor.
            `start` then counts within that box.
        aliases: Other names that are tied to this one.
    """

    name: str
    shape: Sequence[int]
    master: torch.Tensor
    forward: torch.Tensor | None
    _: KW_ONLY
    start: int = 0
    within: tuple[Sequence[int], Sequence[int]] | None = None
    aliases: Sequence[str] = ()


def _problem_with(one: MasterRange, terms: Terms) -> str | None:
    shape = tuple(one.shape)
    offset, extent = one.within or ((0,) * len(shape), shape)
    if not len(offset) == len(extent) == len(shape) or not all(
        0 <= o <= o + e <= s for o, e, s in zip(offset, extent, shape, strict=True)
    ):
        return f"the box {one.within} does not fit its shape {list(shape)}"
    if not 0 <= one.start <= math.prod(extent) - one.master.numel():
        return f"{one.master.numel()} elements from index {one.start} do not fit {list(extent)}"
    if isinstance(one.aliases, str):
        return "aliases must be a list of names"
    if not all(t is None or t.is_contiguous() for t in (one.master, one.forward)):
        return "master and forward must be contiguous"
    if one.forward is None:
        return None
    mode, served = terms.rounding.mode, str(terms.rounding.dtype).removeprefix("torch.")
    if (one.master.dtype, one.forward.dtype) != (torch.float32, terms.rounding.dtype):
        found = f"{one.master.dtype} and {one.forward.dtype}"
        return f"master must be float32 and forward {served}, not {found} (the mode is {mode})"
    if (one.master.numel(), one.master.device) != (one.forward.numel(), one.forward.device):
        return "master and forward must have the same length and device"
    if matches(map(without_wrappers, (one.name, *one.aliases)), terms.keep):
        return f"keep matches it, but the forward pass uses it in {served}"
    return None


def _pieces_of(one: MasterRange) -> Iterator[Piece]:
    names, shape = tuple(map(without_wrappers, (one.name, *one.aliases))), tuple(one.shape)
    master = one.master.detach().view(-1)
    forward = None if one.forward is None else one.forward.detach().view(-1)
    if one.within is None or not shape or not len(master):
        yield Piece(names, shape, master, forward, start=one.start)
        return
    corner, extent = one.within
    at = 0
    for box in boxes_of_range(extent, one.start, len(master)):
        part = slice(at, at := at + math.prod(box.extent))
        yield Piece(
            names,
            shape,
            master[part].view(box.extent),
            None if forward is None else forward[part].view(box.extent),
            tuple(a + b for a, b in zip(corner, box.offset, strict=True)),
        )


def pieces_of(ranges: Sequence[MasterRange], terms: Terms) -> list[Piece]:
    for one in ranges:
        if not isinstance(one, MasterRange):
            raise RefusedError(f"expected MasterRange objects, not a {type(one).__name__}")
        if problem := _problem_with(one, terms):
            raise RefusedError(f"tensor {one.name!r}: {problem}")
    return [piece for one in ranges for piece in _pieces_of(one)]


class _Ranges(Setup):
    """The caller says when masters change, and gathers the forward weights itself."""

    def __init__(self, ranges: Iterable[MasterRange], terms: Terms) -> None:
        self._ranges = list(ranges)
        self.updates = 0
        pieces_of(self._ranges, terms)

    def pieces(self) -> list[Piece]:
        return [piece for one in self._ranges for piece in _pieces_of(one)]

    def mark(self) -> object:
        return self.updates

    def unrounded_mark(self) -> object:
        return mark_of_values(one.master for one in self._ranges if one.forward is None)


class MasterBridge(Bridge):
    """What `attach_masters` returns."""

    def __init__(
        self,
        ranges: _Ranges,
        model: nn.Module | None,
        options: Options,
        terms: Terms,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._ranges = ranges
        self._last: int | None = None
        super().__init__(ranges, model, self._last_step, options, terms, ranks, stack)

    def update(self, step: int) -> None:
        """Collective. Writes the bits of `step` to every `forward`, and publishes if it is due.

        Call it wherever the trainer would copy its masters to the model: at the start, after
        loading a checkpoint, and after each optimizer step.
        """
        self._check_open()
        last, self._last = self._last, check_count("step", step)
        self._ranges.updates += 1
        try:
            self._advance(resumed=last is None or step != last + 1)
        finally:
            self._refresh()

    def _last_step(self) -> int:
        if self._last is None:
            raise RefusedError("call update(step) first, once the masters are loaded")
        return self._last


def attach_masters(
    ranges: Iterable[MasterRange], *, model: nn.Module | None = None, **keywords: "Unpack[Keywords]"
) -> MasterBridge:
    """Collective. Like `attach`, for a trainer that copies fp32 masters to its model itself.

    `model` is the transformers model whose names the ranges have, if any. Its files and layout then
    come along. It may be on the meta device.
    """
    options = options_of(keywords)
    if options.keep_inputs:
        raise RefusedError("attach_masters casts no inputs, so it takes no keep_inputs")
    if options.lora is not None:
        raise RefusedError("attach_masters serves the ranges as they are, so it takes no lora")
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(contextlib.closing(Ranks(options.process_group)))
        terms = terms_of(options, ranks)
        with ranks.together():
            setup = _Ranges(ranges, terms)
        return MasterBridge(setup, model, options, terms, ranks, stack)
