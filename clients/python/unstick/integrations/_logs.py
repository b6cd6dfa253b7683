"""What goes into a trainer's own log."""

import sys
import weakref

from unstick.stats import Figures
from unstick.trainer.reporting import Reporting

_PREFIX = "unstick/"

# `unstick stats` has the others, which would crowd a console.
_LOGGED = (
    "version",
    "model/changed",
    "model/stuck",
    "model/stuck_nearest",
    "model/update_delivered",
    "model/update_delivered_stderr",
    "model/update_delivered_nearest",
    "mismatch/k1",
    "mismatch/k3",
    "mismatch/probability_gap",
    "mismatch/lag_1/k3",
    "stages/paused",
    "stages/waited",
)

_standing: "weakref.WeakKeyDictionary[Reporting, set[str]]" = weakref.WeakKeyDictionary()


def figures_for_log(source: Reporting) -> Figures:
    """The main figures, and 1 for each alarm, or 0 once it has ended. A new one is printed."""
    if source.closed or not (figures := source.stats()):
        return {}
    alarms = {alarm.name: alarm for alarm in source.alarms()}
    logged = {name.removeprefix("model/"): figures[name] for name in _LOGGED if name in figures}
    logged["alarms"] = len(alarms)
    before, _standing[source] = _standing.get(source, set()), set(alarms)
    logged |= {f"alarm/{name}": name in alarms for name in sorted({*before, *alarms})}
    for name in alarms.keys() - before:
        print(f"unstick: {alarms[name]}", file=sys.stderr)
    return {_PREFIX + name: float(value) for name, value in logged.items()}
