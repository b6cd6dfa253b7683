"""The checker, on a sound history and on one that breaks each promise."""

import dataclasses
import itertools
import random
import re

import numpy as np
import pytest

from faults import checker, expected, limits, schedule, workload
from faults.mode import MODES
from faults.report import report
from support import contract

VERSIONS = 12
DEMANDS = limits.Demands(faults=1, versions=VERSIONS)
PLAIN, INSIDE = MODES["cpu"], MODES["cpu-inside"]


def event(t, kind, who="", **fields):
    return {"t": t, "kind": kind, "who": who} | fields


def step_of(version, launch, t):
    """In the second after `t`, a step is committed and everyone loads it."""
    digest, bits = expected.outcome(launch, version)
    record = {"version": version, "step": version, "digest": digest}
    for pid, who in enumerate(workload.named("trainer")):
        call = {"pid": pid, "op": "publish", "launch": launch, "step": version}
        yield event(t + 0.1, "call", who, **call)
        masters = expected.master_bits(launch, version, who)
        yield event(t + 0.2, "return", who, **call | record, bits=masters)
    for pid, who in enumerate(workload.named("subscriber"), 10):
        yield event(t + 0.3, "call", who, pid=pid, op="load")
        yield event(t + 0.4, "read_back", who, version=version, seconds=0.1, bits=bits[who])
        yield event(t + 0.5, "return", who, pid=pid, op="load", **record, bits=bits[who])
    for who in workload.named("engine"):
        yield event(t + 0.6, "serve", who, label=str(version), bits=bits[who])
    yield event(t + 0.7, "record", **record)
    yield event(t + 0.8, "shown", name="subscriber-0", version=version)
    memory = {"memory": 20 << 20, "heap": 1 << 20, "descriptors": 30, "links": 1, "on_gpu": False}
    yield event(t + 0.9, "sample", "sidecar-a", pid=20, version=100 * version, **memory)
    yield event(100 + version, "record", **record, final=True)


def struck(fault, t):
    """The events of a fault that came alone, and ended at `t`."""
    fields = {"action": fault.action, "at": fault.point, "by": fault.reached_by, "held": ""}
    yield event(t, "fault", fault.target, began=t - fault.seconds - 0.01, **fields)
    yield event(t, "healed", faults=1)


def sound():
    """Version N comes at second N. A relay is killed before 4, and engine-0 stopped before 9."""
    return [
        *(e for v in range(1, VERSIONS + 1) for e in step_of(v, 1 if v < 7 else 2, v)),
        event(0, "serve", "engine-0", label="default", bits=expected.blank_bits("engine-0")),
        event(2, "memory", name="sidecar-a", bytes=2 * expected.weight_bytes()),
        event(
            3, "probe", version=2, orderly=False, held=True, bits=expected.outcome(1, 2)[1]["probe"]
        ),
        event(4, "probe", version=3, orderly=False, held=False, bits=None),
        event(5, "rolled_back", run="visit-0", bits=expected.visited_bits(1)),
        event(6, "deleted", run="visit-0"),
        event(6.1, "listed", began=5.9, runs=["visit-0"]),
        event(2, "links", "sidecar-a", count=3),
        *struck(schedule.RELAY_FAULTS[0], 4),
        *struck(schedule.Fault("stop", "engine-0", 0.1), 9),
        event(200, "end"),
    ]


def facts_of(history):
    return checker.Facts(sorted(history, key=lambda e: e["t"]))


def verdict(history, demands=DEMANDS):
    """All violations, each after the first word of its heading."""
    verdicts = checker.check(facts_of(history), demands)
    return [f"{heading.split()[0]} {one}" for heading in verdicts for one in verdicts[heading]]


def matches(one, **fields):
    return all(one.get(name) == value for name, value in fields.items())


def change(where, **to):
    return lambda history: [e | to if matches(e, **where) else e for e in history]


def drop(**where):
    return lambda history: [e for e in history if not matches(e, **where)]


def add(*events):
    return lambda history: [*history, *events]


def both(first, second):
    return lambda history: second(first(history))


def replace_version(version, launch):
    fresh = list(step_of(version, launch, version))
    times = {e["t"] for e in fresh}
    return lambda history: [e for e in history if e["t"] not in times] + fresh


def grow(field, by):
    return lambda history: [
        e | {field: e[field] + by * e["t"]} if e["kind"] == "sample" else e for e in history
    ]


def stall(seconds):
    """Nothing happens during the fault, which lasts that much longer."""
    return lambda history: [e | {"t": e["t"] + seconds} if e["t"] >= 9 else e for e in history]


def stall_for(target):
    return both(stall(6), change({"kind": "fault", "action": "stop"}, who=target))


def holding(sidecar, copies, **fields):
    size = copies * expected.weight_bytes()
    return add(event(5, "memory", name=sidecar, bytes=size, **fields))


def failed_load(began, ended, **fields):
    fields = {"error": "DeadlineError", "message": "the sidecar", "held": None, "bits": ""} | fields
    return add(
        event(began, "call", "subscriber-0", pid=30, op="load"),
        event(ended, "return", "subscriber-0", pid=30, op="load", **fields),
    )


def older_bits(who):
    return expected.outcome(1, 4)[1][who]


FIFTH = {"version": 5, "step": 5, "digest": expected.outcome(1, 5)[0]}
CRASH = event(5, "exit", "coordinator", pid=40, code=1, expected=False)

BREAKS = {
    "1. .* other bits than version 5": change(
        {"kind": "return", "who": "subscriber-1", "version": 5}, bits=older_bits("subscriber-1")
    ),
    "1. subscriber-0 was shown with version 5": change(
        {"kind": "read_back", "version": 5}, bits=""
    ),
    "2. version 5 is not step 5 of any one launch": change(FIFTH, digest="0" * 32),
    "2. version 5 was committed without one": drop(who="trainer-1", step=5),
    "2. version 10 comes from launch 1": replace_version(10, launch=1),
    "2. trainer-1 .* not what it sent": change({"who": "trainer-1", "version": 5}, launch=5),
    "2. .* outlived its lease": change({"kind": "read_back", "version": 5}, seconds=2.6),
    "2. .* claims version 5": failed_load(5.8, 5.9, held=5),
    "3. the masters of trainer-0": change({"who": "trainer-0", "version": 5}, bits=""),
    "4. engine-0 .* label, 5": change(
        {"who": "engine-0", "label": "5"}, bits=older_bits("engine-0")
    ),
    "4. engine-0 .* label, default": change({"label": "default"}, bits=older_bits("engine-0")),
    "4. engine-1 .* label, 99": add(event(5, "serve", "engine-1", label="99", bits="")),
    "5. a load .* waited 16.0 s": failed_load(20, 36),
    "5. a load .* waited 180.0 s": add(event(20, "call", "subscriber-0", pid=30, op="load")),
    "5. .* names nobody": failed_load(20, 21, message="timed out"),
    "6. .* held trainer up": stall(6),
    "6. .* held engine-1 up": stall(6),
    "6. the fault of sidecar-c .* held subscriber-2 up": stall_for("sidecar-c"),
    "6. the fault of sidecar-d .* held subscriber-3 up": stall_for("sidecar-d"),
    "6. the fault of host-c .* held trainer up": stall_for("host-c"),
    "7. version 12, .* not in the last ledger": drop(version=12, final=True),
    "7. .* a gap": drop(version=5),
    "7. version 5 has changed": change({"version": 5, "final": True}, step=4),
    "7. a retry made version 13": add(
        event(150, "record", version=13, step=12, digest=expected.outcome(2, 12)[0], final=True)
    ),
    "7. .* said held": change({"kind": "probe", "held": True}, bits=None),
    "7. .* said gone": change({"kind": "probe", "held": True}, held=False),
    "7. version 2 was on no disk": change({"held": False}, version=2, orderly=True),
    "8. sidecar-a had": holding("sidecar-a", 10),
    "8. sidecar-b had": holding("sidecar-b", 22),
    "8. sidecar-c had": holding("sidecar-c", 7),
    "8. sidecar-a had .* after a rest": holding("sidecar-a", 4, rested=True),
    "8. sidecar-c had .* after a rest": holding("sidecar-c", 4, rested=True),
    "8. sidecar-a .* had 4 links": change({"kind": "links"}, count=4),
    "8. the memory of sidecar-a grew": grow("memory", 1 << 20),
    "8. the heap of sidecar-a grew": grow("heap", 1 << 20),
    "8. the descriptors of sidecar-a grew": grow("descriptors", 1),
    "runs visit-0 was rolled back to other": change(
        {"kind": "rolled_back"}, bits=expected.visited_bits(2)
    ),
    "runs visit-0 was deleted, and is listed": change({"kind": "listed"}, began=6.05),
    "runs visit-0 was deleted, and is on disk": change(
        {"kind": "listed"}, began=6.05, on_disk=True
    ),
    "the it has 0 `deleted`": drop(kind="deleted"),
    "no the job did not recover": lambda history: [
        e for e in history if e["who"] != "engine-1" or e["t"] < 9
    ],
    "no the harness waited in vain": add(event(50, "stuck", message="a commit")),
    "no coordinator .* ended with 1": add(CRASH),
    "no coordinator .* ended with -11": add(
        CRASH | {"code": -11}, event(6, "full", "state", began=4)
    ),
    "the it has 0 faults": drop(kind="fault"),
    "the it has 0 faults of `kill sidecar-c` at": change({"kind": "fault"}, at=""),
    "the it has 0 faults of .* at `relay.passing`": change({"kind": "fault"}, by="sidecar-b"),
    "the it has 0 loads by engine-1": drop(who="engine-1"),
    "the it has 0 `end`": drop(kind="end"),
    "the it has 0 versions": lambda history: [],
}

EXCUSES = {
    "nothing": add(),
    "a caller that was stopped": both(
        failed_load(20, 36), add(event(30, "frozen", pid=30, began=25))
    ),
    "a caller that was killed": add(
        event(20, "call", "subscriber-0", pid=30, op="load"),
        event(21, "exit", "subscriber-0", pid=30, code=-9, expected=True),
    ),
    "a stall of the whole machine": both(stall(6), add(event(14, "frozen", began=10))),
    "a stall for a holder": stall_for("sidecar-a"),
    "a stall for a holder's host": stall_for("host-b"),
    "more buffers while old versions are leased": holding("sidecar-a", 9),
    "the copies of a connection that has ended": holding("sidecar-c", 6),
    "a stall for a holder's route": stall_for("route-c-a"),
    "a stall for the head": stall_for("host-head"),
    "the descriptors of more links": lambda history: [
        e | {"links": 3, "descriptors": 36} if e["kind"] == "sample" and e["t"] > 9 else e
        for e in history
    ],
    "three buffers after a rest": holding("sidecar-c", 3, rested=True),
    "no start on a full disk": add(CRASH, event(6, "full", "state", began=4)),
}


@pytest.mark.parametrize("violation", BREAKS)
def test_it_finds(violation):
    found = verdict(BREAKS[violation](sound()))
    assert any(re.match(violation, one) for one in found), found


@pytest.mark.parametrize("excuse", EXCUSES)
def test_it_allows(excuse):
    assert verdict(EXCUSES[excuse](sound())) == []


def test_a_soak_needs_every_kind_and_point_and_long_faults_and_lives():
    found = "\n".join(verdict(sound(), limits.Demands(1000, 10_000)))
    for missing in ("`kill link`", "`engine.paused`", "lives of a coordinator", "long faults"):
        assert missing in found
    for kind in ("power servers", "remove state", "remove weights", "exhaust coordinator"):
        assert f"0 faults of `{kind}`" in found
    assert "0 sidecars measured after a rest" in found
    assert "`unplug host-c` at `relay.passing`" in found
    assert "0 faults of `stop engine`" not in found
    assert "lives of a sidecar" not in found


@pytest.mark.parametrize("missing", schedule.RELAY_FAULTS)
def test_each_relay_fault_must_fire_in_full(missing):
    def lacking(faults):
        history = drop(kind="fault")(sound()) + [e for f in faults for e in struck(f, 10)]
        found = verdict(history, limits.Demands(50, VERSIONS))
        return [one for one in found if "at `relay." in one]

    others = [fault for fault in schedule.RELAY_FAULTS if fault != missing]
    (found,) = lacking([*others, dataclasses.replace(missing, seconds=missing.seconds / 2)])
    assert f"`{missing.action} {missing.target}` at `{missing.point}`" in found
    for who in schedule.alike(missing.reached_by):
        assert lacking([*others, missing.sprung_by(who)]) == []


@pytest.mark.parametrize(
    ("target", "stranded"),
    [
        ("sidecar-c", {"engine-1"}),
        ("host-c", {"engine-1", "subscriber-1"}),
        ("route-c-head", {"engine-1"}),
        ("route-head-d", {"subscriber-2", "subscriber-3"}),
        ("route-c-d", {"engine-1", "subscriber-2", "subscriber-3"}),
    ],
)
def test_a_lost_relay_may_hold_up_only_those_that_need_it(target, stranded):
    found = verdict(stall_for(target)(sound()))
    held_up = {re.search(r"held (\S+) up", one)[1] for one in found}
    assert held_up == {"trainer", *workload.SIDECAR_OF} - stranded


def test_the_report_has_the_time_until_the_last_party_has_recovered():
    facts = facts_of(sound())
    text = report(facts, DEMANDS, checker.check(facts, DEMANDS))
    assert "| stop engine | 1 | 1 | 0.60 | 0.60 | 0.60 |" in text


def test_the_quick_digest_is_the_contracts():
    bits = np.random.default_rng(0).integers(0, 2**16, 2100).astype(np.uint16)
    assert expected.digest_of(bits) == contract.digest(bits)


@pytest.mark.parametrize(
    ("mode", "act"), [(mode, act) for mode in (PLAIN, INSIDE) for act in schedule.acts(mode)]
)
def test_a_schedule_follows_its_seed_and_spares_whom_it_should(mode, act):
    def first(seed):
        return list(itertools.islice(schedule.rounds(random.Random(seed), act, mode), 600))

    assert first(1) == first(1) != first(2)
    ended = {f.target for faults in first(1) for f in faults if f.action in ("kill", "restart")}
    assert ended == set(workload.HOST_OF) - set(act.spared)


def test_a_coordinator_inside_has_no_host_or_fate_of_its_own():
    for act in schedule.acts(INSIDE):
        assert act.allows("kill", "coordinator") == act.allows("kill", "sidecar-a")
        for faults in itertools.islice(schedule.rounds(random.Random(1), act, INSIDE), 600):
            targets = {fault.target for fault in faults}
            assert not {"coordinator", "sidecar-a"} <= targets
            assert not any("head" in target for target in targets)
