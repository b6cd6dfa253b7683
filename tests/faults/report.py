"""A history's figures and verdicts, as Markdown."""

import collections
import math
import statistics

from faults import checker, schedule

_MOST_VIOLATIONS = 10


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def _spread(seconds):
    if not seconds:
        return [0, "", "", ""]
    ordered = sorted(seconds)
    p95 = ordered[math.ceil(0.95 * len(ordered)) - 1]
    return [len(ordered), *(f"{s:.2f}" for s in (statistics.median(ordered), p95, ordered[-1]))]


def _kind(fault):
    return schedule.kind_of(fault["action"], fault["who"])


def _faults(facts):
    counts = collections.Counter(map(_kind, facts["fault"]))
    times = collections.defaultdict(list)
    for one, seconds in checker.recoveries(facts):
        if seconds is not None:
            times[_kind(one.faults[0]) if len(one.faults) == 1 else None].append(seconds)
    return recovery_table(counts, times)


def recovery_table(counts, times):
    rows = [[kind, count, *_spread(times[kind])] for kind, count in sorted(counts.items())]
    if None in times:
        rows.append(["several at once", "", *_spread(times[None])])
    return _table(["fault", "fired", "timed", "median s", "p95 s", "worst s"], rows)


def _points(facts):
    counts = collections.Counter(fault["at"] for fault in facts["fault"])
    return _table(["point", "faults"], [[f"`{point}`", counts[point]] for point in schedule.POINTS])


def _lives(facts, demands):
    rows = [
        [
            life.who,
            life.versions,
            *(
                " to ".join(f"{size / 2**20:.2f}" for size in life.trends.get(field, ()))
                for field in ("memory", "heap")
            ),
            " to ".join(f"{count:g}" for count in life.trends["descriptors"]),
        ]
        for life in checker.long_lives(facts, demands)
    ]
    if not rows:
        return "No process lived long enough to show a leak."
    return _table(["process", "versions lived", "resident MiB", "heap MiB", "descriptors"], rows)


def _totals(facts):
    failed = sum("error" in event for event in facts["return"])
    late = sum("outlived its lease" in event.get("message", "") for event in facts["return"])
    began = min((event["t"] for event in facts["call"]), default=facts.end)
    delay = max((seconds for _, _, seconds in checker.delays(facts)), default=0)
    held = sum(probe["held"] for probe in facts["probe"])
    return (
        f"{len(facts['fault'])} faults and {len(facts.records)} versions in "
        f"{facts.end - began:.0f} s: {len(facts.successes('load'))} loads by subscribers, "
        f"{len(facts.served())} updates of engines, and {failed} calls that failed, {late} of them "
        f"for outliving a lease. {len(facts['deleted'])} other runs came and went.\n"
        f"The weights were still held after {held} of "
        f"{len(facts['probe'])} outages. A faulty engine, subscriber or receiving sidecar held "
        f"another party up for {delay:.2f} s at most."
    )


def verdict_lines(verdicts):
    for heading, violations in verdicts.items():
        yield f"{f'FAILED ({len(violations)})' if violations else 'ok'}: {heading}"
        yield from (f"    {violation}" for violation in violations[:_MOST_VIOLATIONS])


def report(facts, demands, verdicts):
    parts = _totals(facts), _faults(facts), _points(facts), _lives(facts, demands)
    return "\n\n".join([*parts, "\n".join(verdict_lines(verdicts))])
