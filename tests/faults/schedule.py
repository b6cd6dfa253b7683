"""Which faults come when: a pure function of the seed."""

import dataclasses
import itertools
from dataclasses import dataclass

from faults.workload import HOST_OF, named, role_of

HOLDERS = ("sidecar-a", "sidecar-b")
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
}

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
    "subscriber.writing": named("subscriber"),
    "sidecar.verified": named("sidecar"),
    "engine.paused": ["coordinator"],
    "engine.writing": named("engine"),
    "engine.loaded": ["coordinator"],
}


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

    def involves(self):
        """A launch is one party, and so are a sidecar and its link."""
        names = (self.target, self.reached_by or self.target)
        return {"trainer" if "trainer" in n else n.replace("link", "sidecar") for n in names}


@dataclass(frozen=True)
class Act:
    """A part of the run. Those `spared` are never ended in it, so that a leak has time to show."""

    share: float
    weights_on_disk: bool
    spared: tuple = ()

    def allows(self, action, target):
        if target == "weights":
            return self.weights_on_disk
        return action not in ("kill", "restart", "relaunch") or target not in self.spared


ACTS = (
    Act(0.15, weights_on_disk=False),
    Act(0.15, weights_on_disk=True),
    Act(0.35, False, (*named("trainer"), "sidecar-a", "subscriber-0", "engine-0")),
    Act(0.35, True, ("coordinator", "sidecar-b", "sidecar-c", "subscriber-1", "engine-1")),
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

# In the middle of an update, an engine turns into a new process that has not been paused.
UNSEEN_RESTARTS = tuple(
    Fault("kill", engine, 0, point=point, reached_by="coordinator", holds=True)
    for point in ("engine.paused", "engine.loaded")
    for engine in named("engine")
)


def _dealt(random, cards):
    """Every card comes once before any comes again."""
    while True:
        yield from random.sample(cards, len(cards))


def _seconds(random, action):
    """Within every deadline, past the peers', or past the lease and the clients' too."""
    weights = (85, 12, 3) if action in ("kill", "restart", "relaunch") else (55, 30, 15)
    return random.uniform(*random.choices([(0.02, 0.3), (1, 1.5), (2.6, 3.5)], weights)[0])


def _faults(random, act):
    allowed = {kind: [t for t in KINDS[kind] if act.allows(kind[0], t)] for kind in KINDS}
    kinds = _dealt(random, [kind for kind, targets in allowed.items() if targets])
    points = _dealt(random, [p for p in POINTS if act.weights_on_disk or p != "disk.written"])
    for at_point in _dealt(random, [False, False, False, True, True]):
        point = next(points) if at_point else ""
        reached_by = random.choice(POINTS[point]) if point else ""
        if point and random.random() < 0.7:
            target = reached_by
            action = random.choice([a for a in ("kill", "kill", "stop") if act.allows(a, target)])
        else:
            action, role = next(kinds)
            target = random.choice(allowed[action, role])
        fault = Fault(action, target, _seconds(random, action), 0, point, reached_by)
        yield dataclasses.replace(fault, holds=len(fault.involves()) > 1 and random.random() < 0.5)


def rounds(random, act):
    """Lists of faults that overlap: mostly one, so that its recovery can be timed."""
    faults = _faults(random, act)
    for size in _dealt(random, [1, 1, 1, 1, 1, 1, 3, 4, 4, 5]):
        chosen, busy = [], set()
        while len(chosen) < size:
            fault = next(faults)
            if not fault.involves() & busy:
                busy |= fault.involves()
                chosen.append(dataclasses.replace(fault, delay=random.uniform(0, 0.1 * size)))
        yield chosen


def kind_of(action, target):
    return f"{action} {role_of(target)}"
