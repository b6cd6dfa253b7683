"""Stages a version group by group, and hands each group to the engine's own loader."""

import contextlib
from collections.abc import Callable

import torch

from unstick._shards import no_collection
from unstick.engines.direct import has_layout
from unstick.engines.engine import Engine
from unstick.engines.groups import Item
from unstick.engines.observer import Observer
from unstick.engines.provenance import Provenance
from unstick.engines.rehearsal import LoadPlan
from unstick.engines.staging import PartlyStaged
from unstick.errors import UnstickError, WrongWeightsError
from unstick.kernels import digests
from unstick.shard import Shard

Fetch = Callable[[dict[str, list[Shard]]], object]


def load(engine: Engine, plan: LoadPlan, fetch: Fetch) -> Provenance:
    """Returns where everything went."""
    provenance = Provenance(rehearsal=False, repacked=plan.repacked)
    observer = Observer(provenance)
    kept = _digests_of(engine, plan.kept)
    try:
        with observer:
            engine.begin()
        _place_directly(engine, plan, fetch, provenance)
        for group in plan.groups:
            weights = _stage(group, plan, engine, fetch, provenance)
            with observer:
                engine.load_weights(weights)
            provenance.settle()
            del weights  # Before the next group is allocated.
        with observer:
            engine.finish()
        provenance.settle()
    except Exception:
        with contextlib.suppress(Exception):  # The first error is the one to report.
            engine.abandon()
        raise
    finally:
        if engine.device.type == "cuda":
            torch.cuda.empty_cache()  # A colocated trainer needs the staging memory back.
    for name, now in _digests_of(engine, plan.kept).items():
        if now != kept[name]:
            raise WrongWeightsError(f"the load changed {name}, which the skip rules leave out")
    return provenance


def _digests_of(engine: Engine, names: list[str]) -> dict[str, int]:
    tensors = engine.tensors() if names else {}
    present = [name for name in names if name in tensors]
    return dict(zip(present, digests([tensors[name] for name in present]), strict=True))


@no_collection()
def _place_directly(engine: Engine, plan: LoadPlan, fetch: Fetch, provenance: Provenance) -> None:
    if not plan.direct:
        return
    tensors, wanted = engine.tensors(), dict[str, list[Shard]]()
    for holder, parameter in plan.direct.items():
        if not has_layout(tensor := tensors[holder].data, parameter):
            raise UnstickError(f"the engine's {holder} has another layout than in its dry run")
        for name, (_, start, shape, strides), slices in parameter.placements:
            provenance.arrived(
                name, tensor.as_strided(shape, strides, int(tensor.storage_offset()) + start)
            )
            for one in slices:
                wanted.setdefault(one.tensor, []).append(one.shard(tensor))
        engine.note_written(holder)
    fetch(wanted)
    provenance.settle()


@no_collection()
def _stage(
    group: list[Item], plan: LoadPlan, engine: Engine, fetch: Fetch, provenance: Provenance
) -> list[tuple[str, torch.Tensor]]:
    """Loaders may keep what they are given, so these tensors are never used again."""
    staged = [[item.empty(box, engine.device) for box in item.boxes] for item in group]
    wanted: dict[str, list[Shard]] = {}
    for item, boxes in zip(group, staged, strict=True):
        for data, slices in zip(boxes, plan.slices[item.name], strict=True):
            for one in slices:
                wanted.setdefault(one.tensor, []).append(one.shard(data))
    if wanted:
        fetch(wanted)
    del wanted
    weights = []
    for item, boxes in zip(group, staged, strict=True):
        for at, data in enumerate(boxes):
            boxes[at] = data.contiguous()
            engine.adjust(item.name, boxes[at])
            provenance.stage(item.name, boxes[at])
        whole = PartlyStaged.of(item, boxes, engine.device)
        weights += [(name, whole) for name in item.engine_names]
    return weights
