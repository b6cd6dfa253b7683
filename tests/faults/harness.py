"""Plays the schedule on a world. It judges nothing: that is the checker's job.

Whatever takes time is a generator, which yields while it waits, so that faults can overlap
without threads.
"""

import collections
import contextlib
import math
import random
import signal
import sys
import time

from faults import observers, points, power, schedule, workload
from faults.limits import LONGEST_RECOVERY
from faults.workload import named, role_of
from faults.world import send

_LOADERS = (*named("subscriber"), *named("engine"))
_PATIENCE_AT_A_POINT = 5
_PATIENCE_FOR_A_FULL_DISK = 4
_BETWEEN_VISITS = 1
_CALM = 0.15  # The share of the versions that comes after the last fault.


class Stuck(Exception):
    pass


def _until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        yield
    return result


def _sleep(seconds):
    yield from _until(lambda: False, seconds)


def _must(condition, what):
    if not (yield from _until(condition, LONGEST_RECOVERY)):
        raise Stuck(what)


def _together(tasks):
    while tasks := [task for task in tasks if next(task, "done") != "done"]:
        yield


class Harness:
    def __init__(self, world, history, seed, demands):
        self._world, self._history, self._seed, self._demands = world, history, seed, demands
        self._note, self._mode = history.note, world.mode
        self._faults = self._version = self._step = self._refusals_for_space = 0
        self._committed = (0, 0)  # When the call for the newest version began, and its number.
        self._calls = {}
        self._holds = collections.defaultdict(int)

    def run(self):
        try:
            for _ in self._play():
                self._tick()
        except Stuck as stuck:
            self._note("stuck", message=str(stuck))
        self._follow()
        self._note("end")

    def _tick(self):
        began = time.monotonic()
        time.sleep(0.01)
        if time.monotonic() - began > 0.25:  # The machine is overloaded.
            self._note("frozen", began=began)
        self._follow()
        self._revive()

    def _follow(self):
        for event in self._history.collect():
            kind, who = event["kind"], event["who"]
            if kind == "call":
                self._calls[event["pid"]] = event["t"]
            elif kind == "serve" and event["label"].isdigit():
                self._holds[who] = int(event["label"])
            elif kind == "return" and event.get("error") == "ExhaustedError":
                self._refusals_for_space += 1
            elif kind == "return" and "version" in event:
                self._holds[who] = event["version"]
                if event["op"] == "publish":
                    self._committed = self._calls[event["pid"]], event["version"]
                    self._version, self._step = max(self._version, event["version"]), event["step"]

    def _revive(self):
        """Notes those that have ended by themselves, and starts them again."""
        for who, process in list(self._world.processes.items()):
            if (code := process.poll()) is None:
                continue
            name = "coordinator" if who == self._mode.process("coordinator") else who
            self._note("exit", name, pid=process.pid, code=code, expected=False)
            del self._world.processes[who]
            self._start(who)

    def _play(self):
        world, demands = self._world, self._demands
        acts = schedule.acts(self._mode)
        world.weights_on_disk = acts[0].weights_on_disk
        for who in (*schedule.SERVERS, *_LOADERS):
            world.start(who)
        world.observe(observers.watch)
        world.observe(observers.wait_for_engines, world.awaited)
        yield from self._finish(world.add_engines(), "adding the engines")
        world.launch(1)
        world.visit.set(_BETWEEN_VISITS)
        world.start_visitor()
        yield from self._recover()
        for fault in schedule.relay_faults(demands):
            yield from self._insist(fault)
        dice = random.Random(self._seed)
        yield from self._round([self._outage(schedule.SERVERS, False, power_lost=dice)])
        yield from self._round([self._remove_state(dice)])
        quota = 0
        for number, act in enumerate(acts):
            if number > 0:
                world.within_host = act.within_host
                yield from self._round([self._outage(schedule.SERVERS, act.weights_on_disk)])
            quota += act.share * demands.faults
            if demands.thorough and not act.spared:
                for fault in schedule.UNSEEN_RESTARTS:
                    yield from self._round([self._inject(fault)])
            yield from self._act(act, random.Random(f"{self._seed}/{number}"), round(quota))
        for fault in schedule.LONG_FAULTS if demands.thorough else ():
            yield from self._insist(fault)
        yield from self._calm()
        world.visit.set(math.inf)
        if demands.thorough:
            yield from self._rest()
        yield from self._round([self._outage(schedule.SERVERS, True, orderly=True)])
        yield from self._finish(
            world.observe(observers.read_folders, world.disks["weights"].path),
            "reading the folders",
        )
        # Nothing may be acknowledged after the last reading.
        for who in (*named("trainer"), *_LOADERS):
            yield from self._end(who)
        yield from self._end("coordinator")
        world.start("coordinator")
        yield from self._finish(world.observe(observers.read_ledger), "reading the ledger")

    def _insist(self, fault):
        for _ in range(3):
            # The spacing after an earlier, stalled update would look like this fault's doing.
            yield from self._recover()
            before = self._faults
            yield from self._round([self._inject(fault)])
            if self._faults > before:
                return
            if fault in schedule.RELAY_FAULTS:
                # A sidecar that was found slow is served apart, and so relays nothing.
                yield from self._round([self._outage(schedule.SERVERS, False)])

    def _act(self, act, dice, quota):
        mortal = [who for who in schedule.SERVERS if act.allows("kill", who)]
        for number, faults in enumerate(schedule.rounds(dice, act, self._mode), 1):
            if self._faults >= quota:
                return
            yield from self._round([self._inject(fault) for fault in faults])
            if number % 20 == 5 and "coordinator" in mortal:
                yield from self._round([self._outage(mortal, act.weights_on_disk, power_lost=dice)])
            if number % 20 == 15 and "coordinator" in mortal:
                yield from self._round([self._remove_state(dice)])
            if number % 20 == 0:
                victims = dice.sample(mortal, dice.randint(1, len(mortal)))
                yield from self._round([self._outage(victims, act.weights_on_disk)])
                if act.weights_on_disk and not act.spared:
                    yield from self._round([self._outage(mortal, True, orderly=True)])
                done = f"{self._faults} faults, {self._version} versions"
                print(f"{self._mode.name}: {done}", file=sys.stderr)

    def _round(self, tasks):
        before = self._faults
        self._pace(step=0.15, rollout=0.4)
        yield from _together(tasks)
        self._note("healed", faults=self._faults - before)
        yield from self._recover()
        while self._world.superseded:
            yield from self._kill(*self._world.superseded.pop())
        # Versions keep pace with faults, and no faster, to spare the machine.
        demands = self._demands
        due = (1 - _CALM) * demands.versions * min(self._faults / demands.faults, 1)
        yield from self._reach(due)
        self._world.sample(self._version)

    def _recover(self):
        healed = time.monotonic()
        self._pace(step=0.15, rollout=0)
        yield from _must(lambda: self._committed[0] > healed, "a commit")
        version = self._committed[1]
        self._pace(step=1, rollout=0)
        self._world.awaited[0] = version
        for who in _LOADERS:
            yield from _must(lambda: self._holds[who] >= version, who)  # noqa: B023
        self._world.awaited[0] = 0

    def _reach(self, version):
        self._hurry()
        while (last := self._version) < version:
            yield from _must(lambda: self._version > last, "a commit")

    def _pace(self, step, rollout):
        self._world.step.set(step)
        self._world.rollout.set(rollout)

    def _hurry(self):
        """Loads cost far more than commits, so they pass over more versions."""
        self._pace(step=0, rollout=1.5)

    def _calm(self):
        """Any fault may end the links, so only here can they grow old."""
        length = _CALM * self._demands.versions
        start, born = self._version, {}
        while self._version < start + 4 * length:
            pids = self._world.sample(self._version)
            links = [pids[who] for who in named("link") if who in pids]
            age = max((self._version - born.setdefault(p, self._version) for p in links), default=0)
            old_enough = age >= length or not self._demands.thorough
            if old_enough and self._version >= max(start + length, self._demands.versions):
                return
            yield from self._reach(self._version + length / 30)

    def _rest(self):
        """Steps are so slow that no old version is leased, until spare buffers must be gone."""
        self._pace(step=1, rollout=0)
        yield from _sleep(workload.SPARE_BUFFERS_LAST + 5)
        yield from self._finish(self._world.observe(observers.read_memory), "reading the memory")

    def _finish(self, process, what):
        yield from _must(lambda: process.poll() is not None, what)
        if process.poll() != 0:
            raise Stuck(what)

    def _start(self, who):
        if role_of(who) == "trainer":
            self._world.launch(max(self._step - 2, 1))  # From a checkpoint.
        elif role_of(who) != "link":
            self._world.start(who)

    def _kill(self, who, process, how=signal.SIGKILL):
        if process.poll() is None:
            send(process.pid, how)
            send(process.pid, signal.SIGCONT)
        yield from _must(lambda: process.poll() is not None, f"{who} to end")
        code = process.poll()
        self._note("exit", who, pid=process.pid, code=code, expected=code in (0, -how))

    def _end(self, who, how=signal.SIGKILL):
        if process := self._world.processes.pop(self._mode.process(who), None):
            yield from self._kill(who, process, how)

    @contextlib.contextmanager
    def _frozen(self, pid, began):
        send(pid, signal.SIGSTOP)
        yield
        send(pid, signal.SIGCONT)
        self._note("frozen", pid=pid, began=began)

    def _count(self, action, who, began, point="", by="", held=""):
        self._faults += 1
        self._note("fault", who, action=action, began=began, at=point, by=by, held=held)

    def _outage(self, victims, weights_on_disk, orderly=False, power_lost=None):
        """Servers die together, and come back while no trainer can help them.

        With dice in `power_lost`, that is at any moment, and their disks keep only what was synced.
        """
        if power_lost:
            self._hurry()
            yield from _sleep(power_lost.uniform(0.1, 0.4))
        began = time.monotonic()
        with contextlib.ExitStack() as stack:
            for who in victims if power_lost else ():
                send(self._world.pid(who), signal.SIGSTOP)
            for who in named("trainer"):
                stack.enter_context(self._frozen(self._world.pid(who), began))
            if orderly:
                yield from self._finish(self._world.probe(), "a load before an outage")
            how = signal.SIGTERM if orderly else signal.SIGKILL
            yield from _together([self._end(who, how) for who in victims])
            for disk, users in {"state": ["coordinator"], "weights": named("sidecar")}.items():
                if power_lost and set(users) <= set(victims):
                    self._world.lose_power(disk, power_lost)
            self._world.weights_on_disk = weights_on_disk
            for who in victims:
                self._start(who)
            yield from self._finish(self._world.probe(orderly), "a load after an outage")
        self._count("power" if power_lost else "restart" if orderly else "kill", "servers", began)

    def _remove_state(self, dice):
        """It comes back from a copy of that moment, so a commit in between would be lost."""
        world, began = self._world, time.monotonic()
        path, pid = world.disks["state"].path, world.pid("coordinator")
        with self._frozen(pid, began):
            yield from _must(lambda: points.state_of(pid) in "TZ", "the coordinator to stop")
            copy = power.contents(path)
            power.empty(path)
        yield from _sleep(dice.uniform(0.3, 1))
        yield from self._end("coordinator")
        world.synced.put(path, copy)
        self._start("coordinator")
        self._count("remove", "state", began)

    def _inject(self, fault):
        yield from _sleep(fault.delay)
        caught = None
        if fault.point:
            who, caught = yield from self._catch(fault)
            if caught is None:
                return
            fault = fault.sprung_by(who)
        began, process = time.monotonic(), self._mode.process
        own = caught if process(fault.reached_by) == process(fault.target) else None
        damage = getattr(self, f"_do_{fault.action}")(fault, own or self._target(fault))
        fired = next(damage, False)  # Its first step does the damage.
        with contextlib.ExitStack() as stack:
            if fault.holds:
                stack.enter_context(self._frozen(caught, began))
            elif caught and not (own and fault.action in ("kill", "stop")):
                send(caught, signal.SIGCONT)
            fired = fired and (yield from damage) is not False
            if fault.holds:
                yield from _sleep(0.3)  # The target is back by then.
        if fired:
            held = fault.reached_by if fault.holds else ""
            self._count(fault.action, fault.target, began, fault.point, fault.reached_by, held)

    def _target(self, fault):
        return self._world.pid(fault.target) if fault.target in workload.HOST_OF else None

    def _catch(self, fault):
        """Who has stopped at the point, and its pid, if one comes by."""
        who = fault.reached_by
        names = schedule.alike(who) if fault.point.startswith(("relay", "link")) else [who]
        traps = {name: points.Trap(self._mode.process(name), fault.point) for name in names}
        yield from _until(lambda: any(t.sprung() for t in traps.values()), _PATIENCE_AT_A_POINT)
        pids = {name: pid for name, trap in traps.items() if (pid := trap.collect())}
        yield from _must(
            lambda: all(points.state_of(pid) in "TZ" for pid in pids.values()), f"{who} to stop"
        )
        stopped = [(name, pid) for name, pid in pids.items() if points.state_of(pid) == "T"]
        for _, pid in stopped[1:]:
            send(pid, signal.SIGCONT)
        return stopped[0] if stopped else (who, None)

    # Each of these yields True once it has struck, and returns False if that had no effect.

    def _do_kill(self, fault, pid, how=signal.SIGKILL):
        if pid is None:
            return
        process = self._world.processes.pop(self._mode.process(fault.target), None)
        send(pid, how)
        yield True
        if process is not None:
            yield from self._kill(fault.target, process, how)
        yield from _sleep(fault.seconds)
        self._start(fault.target)

    def _do_restart(self, fault, pid):
        yield from self._do_kill(fault, pid, signal.SIGTERM)

    def _do_stop(self, fault, pid):
        if pid is None:
            return
        with self._frozen(pid, time.monotonic()):
            yield True
            yield from _sleep(fault.seconds)

    def _do_relaunch(self, fault, _pid):
        self._start(fault.target)
        yield True
        yield from _sleep(fault.seconds)

    def _do_unplug(self, fault, _pid):
        ip = self._world.ip(fault.target.split("-")[1])
        self._world.network.plug(ip, connected=False)
        yield True
        yield from _sleep(fault.seconds)
        self._world.network.plug(ip, connected=True)

    def _do_cut(self, fault, _pid):
        ends = [self._world.ip(host) for host in fault.target.split("-")[1:]]
        self._world.network.route(*ends, connected=False)
        yield True
        yield from _sleep(fault.seconds)
        self._world.network.route(*ends, connected=True)

    def _do_remove(self, fault, _pid):
        power.empty(self._world.disks[fault.target].path)
        yield True

    def _do_exhaust(self, fault, pid):
        if pid is None:
            return
        with contextlib.ExitStack() as stack:
            self._world.crowd(fault.target, stack)
            yield True
            yield from _sleep(fault.seconds)

    def _do_fill(self, fault, _pid):
        """SQLite reuses its log's room, so it may be many commits before one is refused."""
        disk = self._world.disks[fault.target]

        def failures():
            disk.fill()  # Also what has been freed since.
            on_state = fault.target == "state"
            return self._refusals_for_space if on_state else self._world.failed_writes()

        began, before = time.monotonic(), failures()
        self._hurry()
        yield True
        if bitten := (yield from _until(lambda: failures() > before, _PATIENCE_FOR_A_FULL_DISK)):
            yield from _sleep(fault.seconds)
        disk.free()
        self._note("full", fault.target, began=began)
        return bitten
