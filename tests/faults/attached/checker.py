"""Judges and reports that job's history. It does no I/O."""

import collections

from faults import checker, expected
from faults.report import recovery_table, verdict_lines

# A server is a child of `unstick host`.
KINDS = [(action, who) for action in ("kill", "stop") for who in ("host", "server", "trainer")]


def right_bits(facts):
    for event in facts["forward"] + facts.successes("load"):
        digest, bits = expected.outcome(0, event["step"])
        if event["bits"] != bits["probe"]:
            yield f"{event['who']} had other bits than the contract's at step {event['step']}"
        if event["digest"] not in (digest, None):
            yield f"{event['who']} took another version for that of step {event['step']}"


def one_record_each(facts):
    digests = collections.defaultdict(set)
    for event in facts["forward"] + facts.successes("load"):
        digests[event["version"]].add(event["digest"])
    for version, found in digests.items():
        if len(found) > 1:
            yield f"version {version} has had {len(found)} digests"


def proves_enough(facts, demands):
    seen = collections.Counter((fault["action"], fault["who"]) for fault in facts["fault"])
    counts = {
        "faults": (len(facts["fault"]), demands.faults),
        "loads": (len(facts.successes("load")), demands.faults),
        "steps in an outage": (
            sum(e["version"] is None for e in facts["forward"]),
            demands.faults // 50,
        ),
        **{f"faults of `{' '.join(kind)}`": (seen[kind], 1) for kind in KINDS},
    }
    for what, (found, wanted) in counts.items():
        if found < wanted:
            yield f"it has {found} {what}, and needs {wanted}"


def check(facts, demands):
    checks = {
        "forward passes and loads have the contract's bits": right_bits(facts),
        "a version keeps its record": one_record_each(facts),
        "every wait has a deadline": checker.waits_end(facts),
        "no hang and no crash": checker.hangs_and_crashes(facts),
        "the history proves enough": proves_enough(facts, demands),
    }
    return {heading: list(violations) for heading, violations in checks.items()}


def report(facts, _demands, verdicts):
    times = collections.defaultdict(list)
    for fault, recovered in zip(facts["fault"], facts["recovered"][1:], strict=False):
        times[f"{fault['action']} {fault['who']}"].append(recovered["seconds"])
    counts = {kind: len(seconds) for kind, seconds in times.items()}
    versions = {event["version"] for event in facts["forward"]} - {None}
    totals = (
        f"{len(facts['fault'])} faults and {len(versions)} versions: {len(facts['forward'])} "
        f"forward passes and {len(facts.successes('load'))} loads."
    )
    return "\n\n".join([totals, recovery_table(counts, times), "\n".join(verdict_lines(verdicts))])
