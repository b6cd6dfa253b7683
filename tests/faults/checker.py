"""Goes through a history for the eight promises of docs/architecture.md. It does no I/O.

Each check yields a sentence for each violation.
"""

import bisect
import collections
import itertools
import math
import re
import statistics
from typing import NamedTuple

from faults import expected, limits, schedule, workload
from faults.workload import named, role_of

# Who was waited for. With a lease, the one that is late is the caller.
_NAMES_SOMEONE = re.compile(
    r"rank \d|sidecar|coordinator|publishers|newer launch|links of|its lease"
)


class Facts:
    """A history, indexed."""

    def __init__(self, events):
        self._by_kind = collections.defaultdict(list)
        for event in events:
            self._by_kind[event["kind"]].append(event)
        self.end = events[-1]["t"] if events else 0
        self.records = {e["version"]: e for e in self["record"]}
        self.final = {e["version"]: e for e in self["record"] if e.get("final")}
        # For each step, the ranks of each launch that set out to publish it.
        self.attempts = collections.defaultdict(lambda: collections.defaultdict(set))
        for call in self["call"]:
            if call["op"] == "publish":
                self.attempts[call["step"]][call["launch"]].add(call["who"])
        # The launch whose masters round to each version's digest.
        self.launch_of = {
            version: launch
            for version, record in self.records.items()
            for launch in self.attempts[record["step"]]
            if expected.outcome(launch, record["step"])[0] == record["digest"]
        }

    def __getitem__(self, kind):
        return self._by_kind[kind]

    def bits(self, who, version):
        if version not in self.launch_of:
            return "of no known version"
        return expected.outcome(self.launch_of[version], self.records[version]["step"])[1][who]

    def returns(self, op):
        return [e for e in self["return"] if e["op"] == op]

    def successes(self, op):
        return [e for e in self.returns(op) if "version" in e]

    def served(self):
        """With the version that the label names."""
        return [e | {"version": int(e["label"])} for e in self["serve"] if e["label"].isdigit()]

    def running_time(self, began, ended, pid=None):
        """Less the time for which that process, or the whole machine, stood still."""
        spans = [e for e in self["frozen"] if e.get("pid") in (None, pid)]
        still = sum(max(min(ended, e["t"]) - max(began, e["began"]), 0) for e in spans)
        return ended - began - still


def _at(event):
    return f"{event['who']} at {event['t']:.3f}".strip()


def right_bits(facts):
    for load in facts.successes("load"):
        if load["bits"] != facts.bits(load["who"], load["version"]):
            yield f"{_at(load)} was acknowledged with other bits than version {load['version']}"
    held = {
        (e["who"], e["version"])
        for e in facts["read_back"] + facts.served()
        if e["bits"] == facts.bits(e["who"], e["version"])
    }
    for shown in facts["shown"]:
        if (shown["name"], shown["version"]) not in held:
            yield f"{shown['name']} was shown with version {shown['version']}, but never held it"


def whole_versions(facts):
    newest = 0
    for version, record in sorted(facts.records.items()):
        launch = facts.launch_of.get(version)
        if launch is None:
            yield f"version {version} is not step {record['step']} of any one launch"
        elif facts.attempts[record["step"]][launch] != set(named("trainer")):
            yield f"version {version} was committed without one of its ranks"
        elif launch < newest:
            yield f"version {version} comes from launch {launch}, which was shut out"
        newest = max(newest, launch or 0)
    for done in facts.successes("publish"):
        if done["digest"] != expected.outcome(done["launch"], done["step"])[0]:
            yield f"{_at(done)} was given version {done['version']}, which is not what it sent"
    ages, scribbled = {}, set()
    for event in sorted(
        facts["read_back"] + facts["scribble"] + facts.returns("load"), key=lambda e: e["t"]
    ):
        who = event["who"]
        if event["kind"] == "read_back":
            ages[who] = event["seconds"]
        elif event["kind"] == "scribble":
            scribbled.add(who)
        elif "version" in event:
            scribbled.discard(who)
            if ages.get(who, 0) > workload.LEASE:
                yield f"{_at(event)} outlived its lease, and succeeded"
        elif (
            event["held"]
            and who not in scribbled
            and event["bits"] != facts.bits(who, event["held"])
        ):
            yield f"{_at(event)} failed, and claims version {event['held']} with other bits"


def masters_untouched(facts):
    for call in facts.returns("publish"):
        if call["bits"] != expected.master_bits(call["launch"], call["step"], call["who"]):
            yield f"the masters of {_at(call)} were changed"


def engines_never_mix(facts):
    for serve in facts["serve"]:
        who, label = serve["who"], serve["label"]
        right = facts.bits(who, int(label)) if label.isdigit() else expected.blank_bits(who)
        if serve["bits"] != right:
            yield f"{_at(serve)} served other bits than those of its label, {label}"


def waits_end(facts):
    pending, spans = {}, []
    for event in sorted(facts["call"] + facts["return"] + facts["exit"], key=lambda e: e["t"]):
        if event["kind"] == "call":
            pending[event["pid"]] = event
        elif call := pending.pop(event["pid"], None):
            spans.append((call, event["t"]))
    for call, ended in spans + [(call, facts.end) for call in pending.values()]:
        if ended - call["t"] <= limits.LONGEST_CALL:
            continue
        if (seconds := facts.running_time(call["t"], ended, call["pid"])) > limits.LONGEST_CALL:
            yield f"a {call['op']} of {_at(call)} waited {seconds:.1f} s"
    for event in facts["return"]:
        if event.get("error") == "DeadlineError" and not _NAMES_SOMEONE.search(event["message"]):
            yield f"the error of {_at(event)} names nobody: {event['message']}"


class Round(NamedTuple):
    faults: list
    healed: float


def rounds(facts):
    faults = iter(facts["fault"])
    found = (Round(list(itertools.islice(faults, e["faults"])), e["t"]) for e in facts["healed"])
    return [one for one in found if one.faults]


def _progress(facts):
    """For the trainer and each of those that load, when it got to each newer version."""
    tracks = collections.defaultdict(list)
    for event in facts.successes("publish") + facts.successes("load") + facts.served():
        track = tracks["trainer" if role_of(event["who"]) == "trainer" else event["who"]]
        if not track or event["version"] > track[-1][1]:
            track.append((event["t"], event["version"]))
    return tracks


def _stranded(target):
    """Who cannot go on without it. None if that may be anyone."""
    if role_of(target) in ("engine", "subscriber"):
        return {target}
    role, *hosts = target.split("-")
    if role == "route":  # The head serves the others as before.
        hosts = set(hosts) - {"head"}
    there = {who for who, host in workload.HOST_OF.items() if host in hosts}
    down = there if role in ("host", "route") else {target}
    sidecars = down & set(named("sidecar"))
    if not sidecars or sidecars & set(workload.HOLDERS):
        return None
    needy = {who for sidecar in sidecars for who in workload.loading_from(sidecar)}
    return needy | down if role == "host" else needy


def delays(facts):
    """While only those that load or receive were at fault: each other's longest standstill."""
    tracks = _progress(facts)
    for faults, healed in rounds(facts):
        struck = [_stranded(who) for one in faults for who in (one["who"], one["held"]) if who]
        if None in struck:
            continue
        began = min(fault["began"] for fault in faults)
        for who in {"trainer", *workload.SIDECAR_OF}.difference(*struck):
            track = tracks[who]
            during = track[bisect.bisect(track, (began,)) : bisect.bisect(track, (healed,))]
            gaps = itertools.pairwise([began, *(t for t, _ in during), healed])
            yield who, faults[0], facts.running_time(*max(gaps, key=lambda gap: gap[1] - gap[0]))


def others_go_on(facts):
    for who, fault, seconds in delays(facts):
        if seconds > limits.LONGEST_DELAY:
            yield f"the fault of {_at(fault)} held {who} up for {seconds:.1f} s"


def records_survive(facts):
    if sorted(facts.final) != list(range(1, len(facts.final) + 1)):
        yield "the ledger's numbers have a gap"
    for told in facts["record"] + facts.successes("publish") + facts.successes("load"):
        record = facts.final.get(told["version"])
        if record is None:
            yield f"version {told['version']}, known to {_at(told)}, is not in the last ledger"
        elif (record["step"], record["digest"]) != (told["step"], told["digest"]):
            yield f"version {told['version']} has changed since {_at(told)} knew it"
    for a, b in itertools.pairwise(facts.final.values()):
        if (a["step"], a["digest"]) == (b["step"], b["digest"]):
            yield f"a retry made version {b['version']} out of version {a['version']}"
    for probe in facts["probe"]:
        right = facts.bits("probe", probe["version"]) if probe["held"] else None
        if probe["bits"] != right:
            said = "held" if probe["held"] else "gone"
            yield f"the record of version {probe['version']} said {said}, and a load disagreed"
    for before, after in itertools.pairwise(facts["probe"]):
        kept = before["held"] and before["version"] == after["version"]
        if after["orderly"] and kept and not after["held"]:
            yield f"version {after['version']} was on no disk after an orderly restart"


def runs_come_and_go(facts):
    for back in facts["rolled_back"]:
        if back["bits"] != expected.visited_bits(1):
            yield f"{back['run']} was rolled back to other bits than it had pinned"
    deleted = {event["run"]: event["t"] for event in facts["deleted"]}
    for seen in facts["listed"]:
        for run in seen["runs"]:
            if deleted.get(run, math.inf) < seen["began"]:
                yield f"{run} was deleted, and is {'on disk' if seen.get('on_disk') else 'listed'}"


class Life(NamedTuple):
    who: str
    versions: int
    trends: dict
    """For each figure, the higher median of its first two quarters, and that of its last."""
    slots: int
    """How many GPU buffers its links may have taken to send from. They end with the links."""


def long_lives(facts, demands):
    by_process = collections.defaultdict(list)
    for sample in facts["sample"]:
        own = sample["descriptors"] - limits.DESCRIPTORS_OF_A_LINK * sample["links"]
        by_process[sample["who"], sample["pid"]].append(sample | {"descriptors": own})
    for (who, _), samples in sorted(by_process.items()):
        versions, quarter = samples[-1]["version"] - samples[0]["version"], len(samples) // 4
        if versions >= demands.long_life and quarter >= 3:
            parts = samples[:quarter], samples[quarter : 2 * quarter], samples[-quarter:]
            values = {
                field: [[one[field] for one in part if one[field] is not None] for part in parts]
                for field in limits.GROWTH
            }
            medians = {f: list(map(statistics.median, v)) for f, v in values.items() if all(v)}
            # Faults that break a sidecar's links leave it with less than it has in health.
            trends = {f: (max(first, second), last) for f, (first, second, last) in medians.items()}
            slots = max(one["links"] * one["on_gpu"] for one in parts[-1])
            yield Life(who, versions, trends, slots)


def _most_bytes(sidecar, rested):
    """For its own shards, and for the slices that it stores."""
    buffers = limits.BUFFERS_AT_REST if rested else limits.MOST_BUFFERS
    copies = limits.COPIES_AT_REST if rested else limits.MOST_COPIES
    # A launch of replicas gives a holder the whole model. Its tensors are aligned.
    copy = expected.weight_bytes() + 256 * len(workload.SHAPES)
    stored = 0 if sidecar == workload.STREAMING else len(workload.loading_from(sidecar))
    return copy * (buffers * (sidecar in workload.HOLDERS) + copies * stored) + limits.VISITORS * (
        not rested
    )


def memory_bounded(facts, demands):
    for seen in facts["memory"]:
        if seen["bytes"] > _most_bytes(seen["name"], seen.get("rested")):
            when = " after a rest" if seen.get("rested") else ""
            yield f"{seen['name']} had {seen['bytes']} bytes of weights{when}"
    for seen in facts["links"]:
        if seen["count"] > limits.MOST_LINKS:
            yield f"{_at(seen)} had {seen['count']} links"
    for life in long_lives(facts, demands):
        for field, (early, late) in life.trends.items():
            if late - early > limits.GROWTH[field] + life.slots * limits.GPU_BUFFER[field]:
                yield f"the {field} of {life.who} grew from {early:.0f} to {late:.0f}"


def recoveries(facts):
    """For each round, the seconds from its end until a step that began after it is committed and
    everyone has that or a later one. None if that never happened."""
    tracks, calls, commits = _progress(facts), {}, []
    for event in sorted(facts["call"] + facts.successes("publish"), key=lambda e: e["t"]):
        if event["kind"] == "call":
            calls[event["pid"]] = event["t"]
        else:
            commits.append((calls[event["pid"]], event["t"], event["version"]))
    commits.sort()
    for one in rounds(facts):
        try:
            _, committed, version = commits[bisect.bisect(commits, (one.healed,))]
            times = [
                tracks[who][bisect.bisect_left(tracks[who], version, key=lambda p: p[1])][0]
                for who in (*named("subscriber"), *named("engine"))
            ]
            yield one, max(committed, *times) - one.healed
        except IndexError:
            yield one, None


def no_hang_or_crash(facts):
    for one, seconds in recoveries(facts):
        if seconds is None or seconds > limits.LONGEST_RECOVERY:
            yield f"the job did not recover from the fault of {_at(one.faults[-1])}"
    yield from hangs_and_crashes(facts)


def hangs_and_crashes(facts):
    for stuck in facts["stuck"]:
        yield f"the harness waited in vain for {stuck['message']}"
    for ended in facts["exit"]:
        # A coordinator may refuse to start on a full disk, and takes a moment to say so.
        excused = (ended["who"], ended["code"]) == ("coordinator", 1) and any(
            full["began"] <= ended["t"] <= full["t"] + 2
            for full in facts["full"]
            if full["who"] == "state"
        )
        if not ended["expected"] and not excused:
            yield f"{_at(ended)} ended with {ended['code']}"


def _fired(facts, fault):
    """How often it struck in full, with the right process at its point."""
    forms = [fault.sprung_by(who) for who in schedule.alike(fault.reached_by)]
    wanted = [(one.action, one.target, one.point, one.reached_by) for one in forms]
    return sum(
        (e["action"], e["who"], e["at"], e["by"]) in wanted and e["t"] - e["began"] >= fault.seconds
        for e in facts["fault"]
    )


def proves_enough(facts, demands):
    counts = {
        "faults": (len(facts["fault"]), demands.faults),
        "versions": (len(facts.final), demands.versions),
        "publishes": (len(facts.successes("publish")), demands.versions),
        **{
            f"`{kind}` events": (len(facts[kind]), 1)
            for kind in ("shown", "memory", "links", "probe", "rolled_back", "deleted", "end")
        },
    }
    loads = collections.Counter(e["who"] for e in facts.successes("load") + facts.served())
    for who in (*named("subscriber"), *named("engine")):
        counts[f"loads by {who}"] = loads[who], max(len(rounds(facts)), 1)
    for fault in schedule.relay_faults(demands):
        what = f"faults of `{fault.action} {fault.target}` at `{fault.point}`"
        counts[what] = _fired(facts, fault), 1
    if demands.thorough:
        rested = {e["name"] for e in facts["memory"] if e.get("rested")}
        counts["sidecars measured after a rest"] = len(rested), len(named("sidecar"))
        seen = collections.Counter(schedule.kind_of(e["action"], e["who"]) for e in facts["fault"])
        seen.update(fault["at"] for fault in facts["fault"])
        for name in (*map(" ".join, (*schedule.KINDS, *schedule.OUTAGES)), *schedule.POINTS):
            counts[f"faults of `{name}`"] = seen[name], 1
        lives = collections.Counter(role_of(life.who) for life in long_lives(facts, demands))
        for role in schedule.ROLES:
            counts[f"long lives of a {role}"] = lives[role], 1
        for long in schedule.LONG_FAULTS:
            counts[f"long faults of `{long.action} {long.target}`"] = _fired(facts, long), 1
    for what, (found, wanted) in counts.items():
        if found < wanted:
            yield f"it has {found} {what}, and needs {wanted}"


def check(facts, demands):
    """The violations under each heading."""
    checks = {
        "1. verified means the contract's bits": right_bits(facts),
        "2. a version is whole or absent": whole_versions(facts),
        "3. masters are only read": masters_untouched(facts),
        "4. a driven engine serves no mix": engines_never_mix(facts),
        "5. every wait has a deadline": waits_end(facts),
        "6. a slow engine or lost relay delays others by one deadline": others_go_on(facts),
        "7. a committed record survives": records_survive(facts),
        "8. memory is bounded": memory_bounded(facts, demands),
        "runs go back and end when told to": runs_come_and_go(facts),
        "no hang and no crash": no_hang_or_crash(facts),
        "the history proves enough": proves_enough(facts, demands),
    }
    return {heading: list(violations) for heading, violations in checks.items()}
