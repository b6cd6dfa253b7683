"""A dry run of the engine's loader, which finds what it would take and fill, and writes nothing."""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from unstick._regions import Region
from unstick.engines.direct import DirectParameter, find_direct_parameters
from unstick.engines.engine import Engine
from unstick.engines.groups import Item, groups_of
from unstick.engines.observer import Observer
from unstick.engines.provenance import Provenance
from unstick.engines.staging import Slice, merged, slices_of
from unstick.errors import RefusedError
from unstick.layout import Box
from unstick.shard import Shard
from unstick.v1.engines_pb2 import BaseSlice

_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LoadPlan:
    groups: list[list[Item]]
    """What this rank stages for the loader."""
    slices: dict[str, list[list[Slice]]]
    """For each box of those, what to fetch."""
    direct: dict[str, DirectParameter]
    """The parameters that take the rest directly."""
    targets: dict[str, set[str]]
    """For each tensor, the engine's that it goes into."""
    repacked: set[str]
    """The tensors that go where kernels may rewrite them unseen."""
    unmatched: list[str]
    kept: list[str]
    """The parameters that nothing fills."""
    unfilled: list[str]
    """Those of them that the skipped tensors would not fill either."""
    base: Sequence[BaseSlice] = ()
    """What lies beneath an adapter."""

    def empty_slices(self, device: str) -> dict[str, list[Shard]]:
        """New memory for all that this rank takes."""
        lists = [slices for boxes in self.slices.values() for slices in boxes]
        lists += [one.slices for parameter in self.direct.values() for one in parameter.placements]
        wanted: dict[str, list[Shard]] = {}
        for tensor, shape, offset, region in itertools.chain(*lists):
            data = torch.empty(region.shape, dtype=region.dtype, device=device)
            wanted.setdefault(tensor, []).append(Shard(data, shape, offset=offset))
        return wanted


@dataclass(frozen=True)
class _DryRunResult:
    provenance: Provenance
    refused: set[str]
    targets: dict[str, set[str]]
    direct: dict[str, DirectParameter]
    empty: list[str]
    partial: list[str]


def rehearse(
    engine: Engine,
    items: list[Item],
    unskipped: list[Item] | None,
    shapes: Mapping[str, tuple[int, ...]],
    group_bytes: int,
) -> LoadPlan:
    """`unskipped` is what the engine would get with no skip rules, if there are any."""
    if engine.loads_at_once:
        group_bytes = sum(item.bytes for item in items)
    outcome = _try(engine, groups_of(items, group_bytes), shapes)
    kept = unfilled = sorted(outcome.empty + outcome.partial)
    for name, dtype in outcome.provenance.narrowed.items():
        if name in outcome.targets:
            raise RefusedError(
                f"the engine would cast tensor {name!r} to {dtype} with no scale, since it was "
                "started from a quantized checkpoint: start it from one with the run's dtypes"
            )
    for name, dtype in outcome.provenance.widened.items():
        if name in outcome.targets and f"{name}_scale_inv" not in outcome.targets:
            raise RefusedError(
                f"the engine expects tensor {name!r} in {dtype}, and would cast its fp8 values "
                "with no scale: start it from a folder that `unstick pull` wrote for this run"
            )
    if unskipped is not None and kept:
        if outcome.partial:  # Some engines would fill the rest with zeros.
            raise RefusedError(
                f"the skip rules leave only part of {outcome.partial[0]} to load: "
                "skip all the tensors that the engine fuses into it, or none"
            )
        engine.check_can_keep(kept)
        whole = _try(engine, groups_of(unskipped, group_bytes), shapes, quiet=True)
        unfilled = sorted({*whole.empty, *whole.partial}.intersection(kept))

    # A tensor that also goes elsewhere is the loader's, and then so is all in its parameter.
    direct = {
        holder: parameter
        for holder, parameter in outcome.direct.items()
        if all(outcome.targets[one.name] == {holder} for one in parameter.placements)
    }
    placed = {one.name for parameter in direct.values() for one in parameter.placements}
    taken = [
        item._replace(
            engine_names=tuple(name for name in item.engine_names if name not in outcome.refused),
            boxes=_boxes_of(item, outcome),
        )
        for item in items
        if item.name not in placed
        and (item.name in outcome.targets or item.name in outcome.provenance.measured)
    ]
    repacking = set(filter(engine.may_repack, set[str]().union(*outcome.targets.values())))
    return LoadPlan(
        groups=groups_of(taken, group_bytes),
        slices={item.name: [_staged(item, box, shapes) for box in item.boxes] for item in taken},
        direct=direct,
        targets=outcome.targets,
        repacked={name for name, into in outcome.targets.items() if into and into <= repacking},
        unmatched=sorted(item.name for item in items if item.name not in outcome.targets),
        kept=outcome.empty,
        unfilled=unfilled,
    )


def _staged(item: Item, box: Box, shapes: Mapping[str, tuple[int, ...]]) -> list[Slice]:
    return list(slices_of(item, box, Region.of(item.empty(box, "meta")), shapes))


def _boxes_of(item: Item, outcome: _DryRunResult) -> tuple[Box, ...]:
    if item.name not in outcome.targets:
        return ()
    reads = outcome.provenance.reads.get(item.name, set())
    plain = all(read.dtype == item.dtype for read in reads)
    if not (reads and plain and item.shape) or any(part.reshapes for part in item.saved.parts):
        return item.boxes
    return merged(read.bounds_in(item.shape) for read in reads)


def _try(
    engine: Engine,
    groups: list[list[Item]],
    shapes: Mapping[str, tuple[int, ...]],
    *,
    quiet: bool = False,
) -> _DryRunResult:
    with dry_run(engine, groups) as (provenance, refusals):
        targets = targets_of(engine, provenance)
        engine.check_can_fill(set[str]().union(*targets.values()))
        direct = find_direct_parameters(engine, provenance, itertools.chain(*groups), shapes)
        gaps = gaps_of(engine, provenance)
    for name, reason in list(refusals.items())[: 0 if quiet else 3]:
        _log.warning("unstick: the model refuses tensor %r: %.300s", name, reason)
    return _DryRunResult(provenance, set(refusals), targets, direct, *gaps)


@contextlib.contextmanager
def dry_run(
    engine: Engine, groups: list[list[Item]]
) -> Iterator[tuple[Provenance, dict[str, str]]]:
    """Yields where the tensors went, which holds only within it, and those that were refused."""
    provenance = Provenance(rehearsal=True)
    protected = list(engine.tensors().values())
    with engine.rehearsing():
        yield provenance, _offer(engine, groups, provenance, Observer(provenance, protected))


def targets_of(engine: Engine, provenance: Provenance) -> dict[str, set[str]]:
    """For each tensor that was taken, the engine's that it went into."""
    targets: dict[str, set[str]] = {name: set() for name in provenance.consumed}
    for target, tensor in engine.tensors().items():
        for name in provenance.read(tensor):
            targets.setdefault(name, set()).add(target)
    return targets


def _offer(
    engine: Engine, groups: list[list[Item]], provenance: Provenance, observer: Observer
) -> dict[str, str]:
    """Returns the names at which the loader raises, and why."""
    refusals: dict[str, str] = {}

    def attempt(weights: list[tuple[str, torch.Tensor]]) -> None:
        try:
            with observer:
                engine.load_weights(weights)
        except Exception as error:
            if engine.loads_at_once:
                raise
            if len(weights) == 1:
                refusals[weights[0][0]] = f"{type(error).__name__}: {error}"
            else:
                for one in weights:
                    attempt([one])

    for group in groups:
        weights = []
        for item in group:
            tensor = torch.empty(item.shape, dtype=item.dtype, device="meta")
            provenance.stage(item.name, tensor)
            weights += [(name, tensor) for name in item.engine_names]
        attempt(weights)
    return refusals


def gaps_of(engine: Engine, provenance: Provenance) -> tuple[list[str], list[str]]:
    """The parameters that are not written, and those that are only in part."""
    empty, partial = [], []
    tensors = engine.tensors()
    for name, parameter in engine.model.named_parameters():
        if name not in tensors or engine.is_derived(name):
            continue
        whole = Region.of(parameter)
        written = sum(r.elements for r in provenance.of(parameter).written if whole.spans(r))
        if not written:
            empty.append(name)
        elif written < whole.elements and not engine.is_padded(parameter):
            partial.append(name)
    return empty, partial
