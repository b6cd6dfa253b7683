"""Finds or starts the sidecars, and settles with them how the run is rounded."""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import TypeVar

import torch

from unstick.client import Client
from unstick.errors import NotFoundError, RefusedError
from unstick.records import Format
from unstick.trainer.channel import Channel
from unstick.trainer.options import Options
from unstick.trainer.pieces import Piece, Rounding, masters_of, pattern_for
from unstick.trainer.ranks import Ranks
from unstick.trainer.sidecars import JobSidecars

T = TypeVar("T")


@dataclass(frozen=True)
class Terms:
    """The options' rounding and `keep`, with what they leave out taken from the run."""

    rounding: Rounding
    keep: Sequence[str]


def given_address(options: Options) -> str | None:
    address = options.address or os.environ.get("UNSTICK_ADDRESS") or None
    for name, value in (("listen", options.listen), ("http", options.http)):
        if address is not None and value is not None:
            raise RefusedError(
                f"{name}= is for sidecars that attach starts, but it was given {address}"
            )
    return address


def terms_of(options: Options, ranks: Ranks) -> Terms:
    def ask() -> object:
        found = _of_run(options, _terms_of_run)
        return astuple(found or Terms(Rounding(), []))

    inherited, keep = ranks.from_first(ask)
    run = Terms(Rounding(*inherited), keep)
    served_format = options.format or run.rounding.format
    rounding = Rounding(
        run.rounding.seed if options.seed is None else options.seed,
        options.mode or run.rounding.mode,
        options.redraw_every or run.rounding.redraw_every,
        served_format,
        run.rounding.exponents if served_format == "fp8" else {},
    )
    if rounding.format == "fp8" and rounding.mode == "fp16":
        raise RefusedError(
            "mode fp16 has no meaning in format fp8: use stochastic, held or nearest"
        )
    if rounding.format != "fp8" and (options.quantize or options.exponents):
        raise RefusedError('quantize and exponents apply only to format="fp8"')
    if rounding.mode != "stochastic" and rounding.redraw_every != 1:
        raise RefusedError(f"redraw_every is for the stochastic mode, not {rounding.mode}")
    return Terms(rounding, run.keep if options.keep is None else list(options.keep))


def _of_run(options: Options, ask: Callable[[Client], T]) -> T | None:
    """None if there is no run to inherit from."""
    if (address := given_address(options)) is not None and not options.afresh:
        with (
            Client(
                address, run=options.run, connect_timeout=10, credentials=options.credentials
            ) as client,
            contextlib.suppress(NotFoundError),
        ):
            return ask(client)
    return None


def _terms_of_run(client: Client) -> Terms | None:
    if (current := client.status().current) is None:
        return None
    manifest = client.manifest()
    kept = [t.name for t in manifest if t.served_dtype == "float32" and t.exponent is None]
    exponents = {
        t.name: t.exponent for t in manifest if t.exponent is not None and t.served_dtype != t.dtype
    }
    served_format: Format = "fp8" if current.format == "fp8" else "bf16"
    rounding = Rounding(current.seed, current.mode, current.redraw_every, served_format, exponents)
    return Terms(rounding, [pattern_for(name) for name in kept])


def files_of_run(options: Options) -> dict[str, bytes]:
    files = _of_run(options, lambda client: client._definition(with_files=True).files)
    return {file.name: file.content for file in files or ()}


def open_channel(
    pieces: Sequence[Piece],
    options: Options,
    terms: Terms,
    ranks: Ranks,
    stack: contextlib.ExitStack,
) -> Channel:
    """Collective. `stack` gets whatever must be closed."""
    if (device := device_of(pieces)).type == "cuda":
        torch.cuda.empty_cache()  # What PyTorch only keeps in stock would look taken.
    if (address := given_address(options)) is None:
        sidecars = JobSidecars(ranks, device, options)
        stack.callback(sidecars.close)
        address = sidecars.address
    kept = {p.name for p in pieces if p.forward is None and p.master.dtype == torch.float32}
    # Ranks may hold different tensors, but must declare the same patterns.
    patterns = {pattern_for(name) for names in ranks.gather(sorted(kept)) for name in names}
    ties = list({piece.names: None for piece in pieces if len(piece.names) > 1})
    channel = Channel(
        ranks, address, options, terms.rounding, sorted(patterns), ties, masters_of(pieces)
    )
    stack.callback(channel.close)
    return channel


def device_of(pieces: Sequence[Piece]) -> torch.device:
    """A trainer that has offloaded its masters still computes on a GPU."""
    in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    usual = torch.device("cuda", torch.cuda.current_device()) if in_use else torch.device("cpu")
    return next((piece.master.device for piece in pieces if piece.master.is_cuda), usual)
