"""Which faults come when: a pure function of the seed."""

import dataclasses
import itertools
from dataclasses import dataclass

from faults.workload import HOLDERS, HOST_OF, NEIGHBOURS, named, role_of

SERVERS = ("coordinator", *named("sidecar"))
ROLES = ("coordinator", "sidecar", "link", "trainer", "subscriber", "engine")
HOSTS = sorted(set(HOST_OF.values()))

# Each kind of fault, as its action and the role of its target, and the targets that it can have.
KINDS = {
    **{(action, role): named(role) for action in ("kill", "stop") for role in ROLES},
    **{("restart", role): named(role) for role in ("coordinator", "sidecar")},
    ("relaunch", "trainer"): ["trainer-0"],
    ("unplug", "host"): [f"host-{host}" for host in HOSTS],
    ("cut", "route"): [f"route-{a}-{b}" for a, b in itertools.permutations(HOSTS, 2)],
    ("fill", "state"): ["state"],
    ("fill", "weights"): ["weights"],
    ("remove", "weights"): ["weights"],
    **{("exhaust", role): named(role) for role in ("coordinator", "sidecar")},
}

# These come alone, between the others.
OUTAGES = (("power", "servers"), ("remove", "state"))

# Each named point, and who can reach it.
POINTS = {
    "trainer.sending": named("trainer"),
    "sidecar.rounded": HOLDERS,
    "coordinator.before_ledger": ["coordinator"],
    "coordinator.after_ledger": ["coordinator"],
    "sidecar.committed": HOLDERS,
    "disk.written": HOLDERS,
    "sidecar.leased": named("sidecar"),
    "link.transfer": named("link"),
    "relay.passing": ["sidecar-b", "sidecar-c", *NEIGHBOURS],
    "relay.borrowing": NEIGHBOURS,
    "subscriber.writing": named("subscriber"),
    "sidecar.verified": named("sidecar"),
    "engine.paused": ["coordinator"],
    "engine.writing": named("engine"),
    "engine.loaded": ["coordinator"],
}


def alike(who):
    """The planner picks which of two neighbours has the link, so either may play the part."""
    pair = [name.replace("sidecar", role_of(who)) for name in NEIGHBOURS]
    return pair if who in pair else [who]


@dataclass(frozen=True)
class Fault:
    action: str
    target: str
    seconds: float
    delay: float = 0
    point: str = ""
    reached_by: str = ""
    holds: bool = False
    """Whoever reached the point stays there until the target is back, and so sees nothing."""

    def involves(self, mode):
        """A launch is one party, and so are a sidecar, its neighbour and their links."""
        names = (alike(mode.process(n))[0] for n in (self.target, self.reached_by or self.target))
        return {"trainer" if "trainer" in n else n.replace("link", "sidecar") for n in names}

    def sprung_by(self, who):
        target = who if self.target == self.reached_by else self.target
        return dataclasses.replace(self, target=target, reached_by=who)


@dataclass(frozen=True)
class Act:
    """A part of the run. Those `spared` are never ended in it, so that a leak has time to show."""

    share: float
    weights_on_disk: bool
    spared: tuple = ()
    within_host: str = "map"

    def allows(self, action, target):
        if target == "weights":
            return self.weights_on_disk
        return action not in ("kill", "restart", "relaunch") or target not in self.spared

    def reaches(self, point):
        if point == "relay.borrowing":
            return self.within_host == "map"
        return self.weights_on_disk or point != "disk.written"


_EVEN_LOADERS = ("subscriber-0", "subscriber-2", "engine-0")
_ODD_LOADERS = ("subscriber-1", "subscriber-3", "engine-1")
_ACTS = (
    Act(0.15, weights_on_disk=False),
    Act(0.15, weights_on_disk=True, within_host="link"),
    Act(0.35, False, (*named("trainer"), "sidecar-a", *NEIGHBOURS, *_EVEN_LOADERS)),
    Act(0.35, True, ("coordinator", "sidecar-b", "sidecar-c", *_ODD_LOADERS)),
)

# These outlast what the checker allows a call or a delay, so a wait with no deadline would show.
LONG_FAULTS = (
    Fault("stop", "coordinator", 17),
    Fault("stop", "sidecar-b", 17),
    Fault("stop", "trainer-1", 17),
    Fault("unplug", "host-c", 17),
    Fault("stop", "engine-0", 8, point="engine.writing", reached_by="engine-0"),
    Fault("kill", "engine-0", 8, point="engine.writing", reached_by="engine-0"),
    Fault("stop", "subscriber-0", 8, point="subscriber.writing", reached_by="subscriber-0"),
)

# In mid-stream. The long ones show whether the others are served without that relay.
RELAY_FAULTS = tuple(
    Fault(action, target, seconds, point=point, reached_by=relay)
    for point, relay, action, target, seconds in (
        ("relay.passing", "sidecar-c", "kill", "sidecar-c", 0.1),
        ("relay.passing", "sidecar-c", "stop", "sidecar-c", 7),
        ("relay.passing", "sidecar-c", "unplug", "host-c", 7),
        ("relay.passing", "sidecar-c", "cut", "route-c-head", 7),
        ("relay.passing", "sidecar-d", "kill", "sidecar-d", 7),
        ("relay.passing", "sidecar-d", "stop", "sidecar-d", 3),
        ("relay.borrowing", "sidecar-e", "kill", "sidecar-e", 0.1),
        ("relay.borrowing", "sidecar-e", "stop", "sidecar-e", 3),
        ("relay.passing", "sidecar-c", "cut", "route-c-d", 7),
    )
)

# In the middle of an update, an engine turns into a new process that has not been paused.
UNSEEN_RESTARTS = tuple(
    Fault("kill", engine, 0, point=point, reached_by="coordinator", holds=True)
    for point in ("engine.paused", "engine.loaded")
    for engine in named("engine")
)


def acts(mode):
    """A coordinator inside a sidecar is spared when that is."""
    return [
        dataclasses.replace(act, spared=tuple(w for w in HOST_OF if mode.process(w) in act.spared))
        for act in _ACTS
    ]


def relay_faults(demands):
    return RELAY_FAULTS if demands.all_relay_faults else RELAY_FAULTS[:1]


def dealt(random, cards):
    """Every card comes once before any comes again."""
    while True:
        yield from random.sample(cards, len(cards))


def _seconds(random, action):
    """Within every deadline, past the peers', or past the lease and the clients' too."""
    weights = (85, 12, 3) if action in ("kill", "restart", "relaunch") else (55, 30, 15)
    return random.uniform(*random.choices([(0.02, 0.3), (1, 1.5), (2.6, 3.5)], weights)[0])


def _faults(random, act, mode):
    def exists(target):
        return all(mode.host(word) == word for word in target.split("-"))

    allowed = {k: [t for t in KINDS[k] if exists(t) and act.allows(k[0], t)] for k in KINDS}
    kinds = dealt(random, [kind for kind, targets in allowed.items() if targets])
    points = dealt(random, [point for point in POINTS if act.reaches(point)])
    for at_point in dealt(random, [False, False, False, True, True]):
        point = next(points) if at_point else ""
        reached_by = random.choice(POINTS[point]) if point else ""
        if point and random.random() < 0.7:
            target = reached_by
            action = random.choice([a for a in ("kill", "kill", "stop") if act.allows(a, target)])
        else:
            action, role = next(kinds)
            target = random.choice(allowed[action, role])
        fault = Fault(action, target, _seconds(random, action), 0, point, reached_by)
        holds = len(fault.involves(mode)) > 1 and random.random() < 0.5
        yield dataclasses.replace(fault, holds=holds)


def rounds(random, act, mode):
    """Lists of faults that overlap: mostly one, so that its recovery can be timed."""
    faults = _faults(random, act, mode)
    for size in dealt(random, [1, 1, 1, 1, 1, 1, 3, 4, 4, 5]):
        chosen, busy = [], set()
        while len(chosen) < size:
            fault = next(faults)
            if not fault.involves(mode) & busy:
                busy |= fault.involves(mode)
                chosen.append(dataclasses.replace(fault, delay=random.uniform(0, 0.1 * size)))
        yield chosen


def kind_of(action, target):
    return f"{action} {role_of(target)}"
