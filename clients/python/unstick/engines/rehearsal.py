"""A dry run of the engine's loader, which finds what it would take and fill, and writes nothing."""

import logging
from dataclasses import dataclass

import torch

from unstick.engines.engine import Engine
from unstick.engines.groups import Item
from unstick.engines.observer import Observer
from unstick.engines.provenance import Provenance
from unstick.engines.regions import Box, Region
from unstick.shard import Shard

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    groups: list[list[Item]]
    """Only what this rank takes."""
    boxes: dict[str, Box]
    """For tensors of which it takes one slice."""
    targets: dict[str, set[str]]
    """For each tensor, the engine's that it goes into."""
    unmatched: list[str]
    unfilled: list[str]
    partly_filled: list[str]
    """Some of the unfilled."""

    def empty_slices(self, device: str) -> dict[str, torch.Tensor | Shard]:
        """A new tensor for all that this rank takes of each."""
        slices: dict[str, torch.Tensor | Shard] = {}
        for item in (item for group in self.groups for item in group):
            box = self.boxes.get(item.name)
            data = torch.empty(box.extent if box else item.shape, dtype=item.dtype, device=device)
            slices[item.name] = Shard(data, item.shape, offset=box.offset) if box else data
        return slices


def rehearse(engine: Engine, groups: list[list[Item]]) -> Plan:
    provenance = Provenance(rehearsal=True)
    protected = list(engine.tensors().values())
    with engine.rehearsing():
        refused = _offer(engine, groups, provenance, Observer(provenance, protected))
        targets: dict[str, set[str]] = {name: set() for name in provenance.consumed}
        for target, tensor in engine.tensors().items():
            for name in provenance.read(tensor):
                targets.setdefault(name, set()).add(target)
        unfilled, partly_filled = _gaps(engine, provenance)

    def accepted(item: Item) -> Item:
        return item._replace(engine_names=tuple(n for n in item.engine_names if n not in refused))

    taken = [[accepted(item) for item in group if item.name in targets] for group in groups]
    only_reads = {name: next(iter(r)) for name, r in provenance.reads.items() if len(r) == 1}
    return Plan(
        groups=[group for group in taken if group],
        boxes={name: box for name, box in only_reads.items() if box and box.extent},
        targets=targets,
        unmatched=sorted(i.name for group in groups for i in group if i.name not in targets),
        unfilled=unfilled,
        partly_filled=partly_filled,
    )


def _offer(
    engine: Engine, groups: list[list[Item]], provenance: Provenance, observer: Observer
) -> set[str]:
    """Returns the names at which the loader raises."""
    refusals: dict[str, str] = {}

    def attempt(weights: list[tuple[str, torch.Tensor]]) -> None:
        try:
            with observer:
                engine.load_weights(weights)
        except Exception as error:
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
    for name, reason in list(refusals.items())[:3]:
        _log.warning("unstick: the model refuses tensor %r: %.300s", name, reason)
    return set(refusals)


def _gaps(engine: Engine, provenance: Provenance) -> tuple[list[str], list[str]]:
    """The parameters that are not wholly written, and those of them that are in part."""
    empty, partial = [], []
    tensors = engine.tensors()
    for name, parameter in engine.model.named_parameters():
        if name not in tensors:
            continue
        whole = Region.of(parameter)
        written = sum(r.elements for r in provenance.of(parameter).written if whole.spans(r))
        if not written:
            empty.append(name)
        elif written < whole.elements and not engine.is_padded(parameter):
            partial.append(name)
    return sorted(empty + partial), partial
