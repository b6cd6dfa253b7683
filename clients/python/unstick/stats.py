"""Figures as flat dicts of plain numbers, and alarms. docs/statistics.md defines them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from google.protobuf.message import Message

from unstick.errors import NotFoundError
from unstick.v1 import stats_pb2

Figures: TypeAlias = dict[str, float]
"""A figure that has no value has no key."""


@dataclass(frozen=True)
class Alarm:
    """Something that is wrong now or, as a note, may be."""

    name: str
    """Such as "policy_mismatch"."""
    run: str
    """Empty if it concerns them all."""
    subject: str
    """The subscriber, engine or sidecar, if it is about one."""
    seen: str
    cause: str
    fix: str

    def __str__(self) -> str:
        about = f" ({self.subject})" if self.subject else ""
        return f"{self.name}{about}: {self.seen} {self.cause} {self.fix}"


def alarm_of(alarm: stats_pb2.Alarm) -> Alarm:
    known = stats_pb2.AlarmKind.DESCRIPTOR.values_by_number.get(alarm.kind)
    name = known.name.removeprefix("ALARM_KIND_").lower() if known else f"kind_{alarm.kind}"
    return Alarm(name, alarm.run, alarm.subject, alarm.seen, alarm.cause, alarm.fix)


def _flat(message: Message, prefix: str, *, without: str = "") -> Figures:
    """Each bucket of a histogram goes under its first field."""
    figures: Figures = {}
    for field in message.DESCRIPTOR.fields:
        name, value = field.name, getattr(message, field.name)
        if field.message_type is not None:
            key = field.message_type.fields[0].name
            for bucket in value:
                figures |= _flat(bucket, f"{prefix}{name}/{getattr(bucket, key)}/", without=key)
        elif name != without and (not field.has_presence or message.HasField(name)):
            figures[prefix + name] = value
    return figures


def _mismatch(stats: stats_pb2.VersionStats, prefix: str) -> Figures:
    figures: Figures = {f"{prefix}version": stats.version.number} if stats.mismatch else {}
    for one in stats.mismatch:
        lag = one.lag if one.HasField("lag") else "unknown"
        figures |= _flat(one, prefix if lag == 0 else f"{prefix}lag_{lag}/", without="lag")
    return figures


def figures_of(versions: Sequence[stats_pb2.VersionStats], prefix: str) -> Figures:
    """Of the last, with the mismatch of the last that has any."""
    last = versions[-1]
    figures: Figures = {
        f"{prefix}version": last.version.number,
        f"{prefix}step": last.version.step,
    }
    if last.HasField("model"):
        figures |= _flat(last.model, f"{prefix}model/")
    figures |= _flat(last.stages, f"{prefix}stages/", without="waited_for")
    reported = next((one for one in reversed(versions) if one.mismatch), last)
    return figures | _mismatch(reported, f"{prefix}mismatch/")


def parts_of(stats: stats_pb2.VersionStats, parts: Iterable[stats_pb2.Part]) -> dict[str, Figures]:
    if stats.thinned:
        raise NotFoundError(
            f"version {stats.version.number} no longer has figures by layer and tensor, "
            "only the model's totals"
        )
    return {part.name: _flat(part.sticking, "") for part in parts}
