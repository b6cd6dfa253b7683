"""One rank of an engine, which obeys the coordinator's orders and reports through a sidecar."""

import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field, fields

import torch

from unstick.client import Client
from unstick.engines.engine import Engine
from unstick.engines.groups import Item, groups_of, items_of
from unstick.engines.loading import Fetch, load
from unstick.engines.mirror import Mirror
from unstick.engines.read_back import Holding, read_back
from unstick.engines.rehearsal import Plan, rehearse
from unstick.errors import RefusedError, UnstickError, WrongWeightsError
from unstick.subscriber import Subscriber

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

    @staticmethod
    def parse(text: str) -> "Order":
        """Fields that a newer coordinator adds are ignored."""
        try:
            given = json.loads(text)
            return Order(**{f.name: given[f.name] for f in fields(Order) if f.name in given})
        except (TypeError, ValueError) as error:
            raise RefusedError(f"this is not an order: {error}") from None


class Worker:
    """It stages about `group_bytes` at a time, or one layer if that is more."""

    def __init__(self, engine: Engine, *, group_bytes: int = 256 << 20) -> None:
        self._engine, self._group_bytes = engine, group_bytes
        self._subscriber: tuple[tuple[str, str, str], Subscriber] | None = None
        self._rehearsed: tuple[list[Item], Plan] | None = None
        self._declared: Plan | None = None
        self._holding: Holding | None = None
        self._mirror: Mirror | None = None
        self.asleep = False
        """Set while the weights' memory is unmapped, and must not be touched."""
        self.after_load: Callable[[], object] = lambda: None

    def obey(self, text: str) -> dict[str, object]:
        """Never raises: after an error in one rank, vLLM's replies stay one call behind."""
        request = error = ""
        try:
            order = Order.parse(text)
            request = order.request
            if order.action == "state":
                return {"asleep": self.asleep, "holds": self._holding is not None, "error": ""}
            subscriber = self._subscribe(order)
            plan = None
            try:
                with torch.no_grad():
                    plan = self._carry_out(order, subscriber)
            except Exception as failure:
                error = _describe(failure)
                self._rehearsed = None
                if isinstance(failure, WrongWeightsError):
                    self._holding = None
            held = self._holding
            subscriber.report(
                request,
                version=held.version if held else None,
                read_back=held.read_back if held else 0,
                received=held.received if held else (),
                unmatched=plan.unmatched if plan else (),
                unfilled=plan.unfilled if plan else (),
                error=error,
            )
        except Exception as failure:
            error = error or _describe(failure)
        return {"request": request, "rank": self._engine.rank, "error": error}

    def forget(self) -> None:
        """The weights were discarded."""
        self._holding = None

    def close(self) -> None:
        if self._subscriber is not None:
            self._subscriber[1].close()
        self._subscriber = self._declared = self._holding = self._mirror = None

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

    def _carry_out(self, order: Order, subscriber: Subscriber) -> Plan | None:
        if order.action not in ("match", "load", "check", "verify"):
            raise RefusedError(f"the engine's unstick package has no action {order.action!r}")
        if self.asleep:
            raise RefusedError("the engine is asleep")
        if order.action in ("check", "verify"):
            if self._holding is not None:
                self._holding.verify(self._engine, in_full=order.action == "verify")
            return None
        plan = self._plan(order)
        if plan is not self._declared:
            subscriber.declare(plan.empty_slices("meta"))
            self._declared = plan
        if order.action == "load":
            if not plan.groups:
                raise RefusedError("the engine takes none of the run's tensors")
            self._holding = None
            provenance = load(self._engine, plan, self._fetcher(order, plan, subscriber))
            holding = read_back(self._engine, plan, provenance, order.version)
            self.after_load()
            self._holding = holding
        return plan

    def _fetcher(self, order: Order, plan: Plan, subscriber: Subscriber) -> Fetch:
        version, timeout = order.version, order.timeout
        if subscriber.transport == "shared" or os.environ.get("UNSTICK_MIRROR") != "1":
            return lambda part: subscriber.load_part(part, version=version, timeout=timeout)
        if self._mirror is None or self._mirror.plan != plan:
            self._mirror = None  # Before another is allocated.
            self._mirror = Mirror(plan)
        self._mirror.update(subscriber, version, timeout)
        return self._mirror.fill

    def _plan(self, order: Order) -> Plan:
        with Client(order.address or None, run=order.run) as client:
            items = items_of(client.manifest(), order.names)
        if self._rehearsed is not None and self._rehearsed[0] == items:
            return self._rehearsed[1]
        plan = rehearse(self._engine, groups_of(items, self._group_bytes))
        if plan.partly_filled and None in order.names.values():
            # Some engines would fill the rest with zeros.
            raise RefusedError(
                f"the skip rules leave only part of {plan.partly_filled[0]} to load: "
                "skip all the tensors that the engine fuses into it, or none"
            )
        self._rehearsed = None if plan.unfilled else (items, plan)
        return plan


def _describe(error: Exception) -> str:
    if isinstance(error, UnstickError):
        return str(error)
    _log.error("unstick: the engine raised", exc_info=error)
    return f"{type(error).__name__}: {error}"[:2000]
