"""One rank of an engine, which obeys the coordinator's orders and reports through a sidecar."""

import json
import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, fields, replace

import torch

from unstick.client import Client
from unstick.engines.adapter import CONFIG_FILE, AdapterSlot, ServesAdapters
from unstick.engines.base import BASE_FILE, Base, describe_base
from unstick.engines.engine import Engine
from unstick.engines.groups import items_of
from unstick.engines.loading import Fetch, load
from unstick.engines.mirror import Mirror
from unstick.engines.read_back import HeldVersion, read_back
from unstick.engines.rehearsal import LoadPlan, rehearse
from unstick.errors import RefusedError, UnstickError, WrongWeightsError
from unstick.layout import layout_of
from unstick.records import tensor_info_of
from unstick.subscriber import Subscriber
from unstick.v1.engines_pb2 import BaseSlice

__all__ = ["Engine", "Worker"]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    action: str
    request: str = ""
    address: str = ""
    run: str = "default"
    name: str = ""
    version: int = 0
    timeout: float = 120.0
    world_size: int = 0
    """Data-parallel replicas may not know how many they are."""
    names: dict[str, str | None] = field(default_factory=dict)
    skipped: dict[str, str] | None = None
    """If there are skip rules: what those that they match would have been called."""
    match: str = ""
    """If it is that of the last order, so are the run's tensors and these names."""
    adapter: str = ""
    """If the run is an adapter: the path that the server is to know it by."""

    @staticmethod
    def parse(text: str) -> "Order":
        """Fields that a newer coordinator adds are ignored."""
        try:
            given = json.loads(text)
            return Order(**{f.name: given[f.name] for f in fields(Order) if f.name in given})
        except (TypeError, ValueError) as error:
            raise RefusedError(f"this is not an order: {error}") from None


class Worker:
    """It stages about `group_bytes` of its slices at a time, or one layer's if that is more."""

    def __init__(self, engine: Engine, *, group_bytes: int = 256 << 20) -> None:
        self._engine, self._group_bytes = engine, group_bytes
        self._subscriber: tuple[tuple[str, str, str], Subscriber] | None = None
        self._rehearsed: tuple[object, LoadPlan] | None = None
        self._match = ""
        self._declared: LoadPlan | None = None
        self._held: HeldVersion | None = None
        self._mirror: Mirror | None = None
        # They outlast a subscription, since the engine goes on serving what they hold.
        self._slots: dict[str, AdapterSlot] = {}
        self._files: dict[str, bytes] = {}
        self._base: Base | None = None
        self._beneath: Base | None = None  # That of the adapter that is held.
        self.asleep = False
        """Set while the weights' memory is unmapped, and must not be touched."""
        self.after_load: Callable[[], object] = lambda: None
        self.room_to_load: Callable[[], AbstractContextManager[object]] = nullcontext

    @property
    def engine(self) -> Engine:
        return self._engine

    def obey(self, text: str) -> dict[str, object]:
        """Never raises: after an error in one rank, vLLM's replies stay one call behind."""
        request = error = ""
        try:
            order = Order.parse(text)
            request = order.request
            if order.action == "state":
                return {"asleep": self.asleep, "holds": self._held is not None, "error": ""}
            subscriber = self._subscribe(order)
            plan, wrong_weights = None, False
            try:
                with torch.no_grad():
                    plan = self._carry_out(order, subscriber)
            except Exception as failure:
                error = _describe(failure)
                self._rehearsed = None
                if wrong_weights := isinstance(failure, WrongWeightsError):
                    self._held = None
            held = self._held
            subscriber.report(
                request,
                version=held.version if held else None,
                read_back=held.read_back if held else 0,
                received=held.received if held else (),
                unmatched=plan.unmatched if plan else (),
                unfilled=plan.unfilled if plan else (),
                base=plan.base if plan else (),
                error=error,
                wrong_weights=wrong_weights,
            )
        except Exception as failure:
            error = error or _describe(failure)
        return {"request": request, "rank": self._engine.rank, "error": error}

    def forget(self) -> None:
        """The weights were discarded."""
        self._held = None

    def close(self) -> None:
        if self._subscriber is not None:
            self._subscriber[1].close()
        self._subscriber = self._declared = self._held = self._mirror = self._base = None

    def _subscribe(self, order: Order) -> Subscriber:
        identity = order.address, order.run, order.name
        if self._subscriber is None or self._subscriber[0] != identity:
            self.close()
            subscriber = Subscriber(
                order.address or None,
                run=order.run,
                name=order.name,
                rank=self._engine.rank,
                world_size=order.world_size or self._engine.world_size,
            )
            self._subscriber = identity, subscriber
        return self._subscriber[1]

    def _carry_out(self, order: Order, subscriber: Subscriber) -> LoadPlan | None:
        if order.action not in ("match", "load", "check", "verify"):
            raise RefusedError(f"the engine's unstick package has no action {order.action!r}")
        if self.asleep:
            raise RefusedError("the engine is asleep")
        if order.action in ("check", "verify"):
            if self._held is not None:
                self._held.verify(in_full=order.action == "verify")
                if self._beneath is not None:
                    self._beneath.verify(in_full=order.action == "verify")
            return None
        plan = self._plan(order)
        if plan is not self._declared:
            subscriber.declare(plan.empty_slices("meta"))
            self._declared = plan
        if order.action == "load":
            (self._load_adapter if order.adapter else self._load_model)(order, plan, subscriber)
        elif order.adapter:
            return replace(plan, unfilled=[], base=self._match_base(order))
        return plan

    def _match_base(self, order: Order) -> list[BaseSlice]:
        record, now = self._files.get(BASE_FILE), Base(self._engine)
        if self._base is None or (record is not None and not self._base.equals(now)):
            self._base = now
        elif record is None:  # Nothing else would notice that a sleep has discarded it.
            self._base.verify(in_full=True)
        self._base.matches.add(order.match)
        return [] if record is None else describe_base(self._engine, record, self._group_bytes)

    def _load_model(self, order: Order, plan: LoadPlan, subscriber: Subscriber) -> None:
        if not plan.targets:
            raise RefusedError("the engine takes none of the run's tensors")
        self._held = self._base = self._beneath = None
        with self.room_to_load():
            held = self._load(self._engine, order, plan, subscriber)
        self.after_load()
        self._held = held

    def _load_adapter(self, order: Order, plan: LoadPlan, subscriber: Subscriber) -> None:
        if (base := self._base) is None or order.match not in base.matches:
            raise RefusedError("the engine's base has not been compared with the trainer's")
        base.verify(in_full=True)
        self._held = None
        held = self._load(self._slots[order.run], order, plan, subscriber)
        self._held, self._beneath = held, base

    def _load(
        self, engine: Engine, order: Order, plan: LoadPlan, subscriber: Subscriber
    ) -> HeldVersion:
        provenance = load(engine, plan, self._fetcher(order, plan, subscriber))
        return read_back(engine, plan, provenance, order.version)

    def _fetcher(self, order: Order, plan: LoadPlan, subscriber: Subscriber) -> Fetch:
        version, timeout = order.version, order.timeout
        if subscriber.transport == "shared" or os.environ.get("UNSTICK_MIRROR") != "1":
            return lambda part: subscriber.load_part(part, version=version, timeout=timeout)
        if self._mirror is None or self._mirror.plan is not plan:
            self._mirror = None  # Before another is allocated.
            self._mirror = Mirror(plan)
        self._mirror.update(subscriber, version, timeout)
        return self._mirror.fill

    def _plan(self, order: Order) -> LoadPlan:
        if self._rehearsed is not None and order.match and order.match == self._match:
            return self._rehearsed[1]
        with Client(order.address or None, run=order.run) as client:
            definition = client._definition(with_files=bool(order.adapter))
        self._files = {
            file.name: file.content
            for file in definition.files
            if file.name in (CONFIG_FILE, BASE_FILE)
        }
        run = definition.tensors, definition.layout, definition.mode, self._files
        given = run, order.names, order.skipped, order.adapter
        if self._rehearsed is None or self._rehearsed[0] != given:
            engine = self._slot_for(order) if order.adapter else self._engine
            manifest = [tensor_info_of(tensor, definition.mode) for tensor in definition.tensors]
            layout = layout_of(definition.layout)
            items, unskipped = items_of(manifest, layout, order.names), None
            if order.skipped is not None or None in order.names.values():
                sent = {name: theirs for name, theirs in order.names.items() if theirs is not None}
                unskipped = items_of(manifest, layout, sent | (order.skipped or {}))
            shapes = {name: one.shape for one in manifest for name in (one.name, *one.aliases)}
            self._rehearsed = (
                given,
                rehearse(engine, items, unskipped, shapes, self._group_bytes),
            )
        self._match = order.match
        return self._rehearsed[1]

    def _slot_for(self, order: Order) -> AdapterSlot:
        if not isinstance(self._engine, ServesAdapters):
            raise RefusedError("the engine cannot serve an adapter")
        if order.run not in self._slots:
            self._slots[order.run] = self._engine.make_slot(order.run, order.adapter)
        self._slots[order.run].config = json.loads(self._files[CONFIG_FILE])
        return self._slots[order.run]


def _describe(error: Exception) -> str:
    if isinstance(error, UnstickError):
        return str(error)
    _log.error("unstick: the engine raised", exc_info=error)
    return f"{type(error).__name__}: {error}"[:2000]
