"""Runs the job, with one fault at a time. It judges nothing."""

import functools
import os
import random
import signal
import subprocess
import time

from faults import clients, workload
from faults.attached import checker, ranks
from faults.harness import Stuck
from faults.limits import LONGEST_RECOVERY
from faults.pace import Pause
from faults.sandbox import RUN
from faults.schedule import dealt
from faults.world import Fork, children, send
from support.sidecar import EXECUTABLE, is_running

_ADDRESS = f"unix:{RUN}/host.sock"
_LOADER = "subscriber-1"
_TRAINERS = [f"trainer-{rank}" for rank in range(ranks.RANKS)]


class Job:
    def __init__(self, history, logs, seed, demands):
        self._history, self._demands, self._dice = history, demands, random.Random(seed)
        self._log = (logs / "job.log").open("wb")
        self._processes, self._pause = {}, Pause()
        self._launches = self._step = self._published = self._loaded = self._commits = 0

    def run(self):
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        os.environ["FAULT_POINTS"] = str(RUN / "no-points")
        self._pause.set(0.1)
        try:
            self._start_host()
            self._fork(_LOADER, clients.subscribe, _LOADER, self._pause, _ADDRESS)
            self._launch()
            self._recover()
            kinds = dealt(self._dice, checker.KINDS)
            for _ in range(self._demands.faults):
                self._strike(*next(kinds))
                self._recover()
        except Stuck as stuck:
            self._history.note("stuck", message=str(stuck))
        self._history.note("end")

    def _strike(self, action, target):
        self._sleep(self._dice.uniform(0, 0.1))
        began, host = time.monotonic(), self._processes["host"].pid
        pid = {
            "host": host,
            "server": self._dice.choice(sorted(children(host))),
            "trainer": self._processes[self._dice.choice(_TRAINERS)].pid,
        }[target]
        if action == "stop":
            send(pid, signal.SIGSTOP)
            self._sleep(self._dice.choices([0.1, 1.3, 3], [6, 3, 1])[0])
            send(pid, signal.SIGCONT)
        elif target == "server":
            send(pid, signal.SIGKILL)  # `unstick host` starts it again.
        elif target == "host":
            servers = list(children(host))
            self._end("host")
            self._wait(lambda: not any(map(is_running, servers)), "its servers to end with it")
            self._start_host()
        else:
            self._end(*_TRAINERS)  # As torchrun does when one has died.
            self._launch()
        self._history.note("fault", target, action=action, began=began)

    def _recover(self):
        """The first commit may have been under way already."""
        healed, before = time.monotonic(), self._commits
        self._wait(lambda: self._commits >= before + 2, "a commit")
        version = self._published
        self._wait(lambda: self._loaded >= version, _LOADER)
        self._history.note("recovered", seconds=time.monotonic() - healed)

    def _start_host(self):
        command = [EXECUTABLE, "host", "--devices", "cpu", "--listen", _ADDRESS, "--http", "off"]
        command += ["--state-dir", RUN / "state", "--lease", str(workload.LEASE)]
        host = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=self._log)
        self._processes["host"] = host
        host.stdout.readline()

    def _launch(self):
        self._launches += 1
        store, step = RUN / f"store-{self._launches}", max(self._step - 2, 0)
        for rank, who in enumerate(_TRAINERS):
            self._fork(who, ranks.train, _ADDRESS, store, rank, step, self._pause)

    def _fork(self, who, job, *arguments):
        def main():
            os.dup2(self._log.fileno(), 2)
            job(functools.partial(self._history.note, who=who), *arguments)

        self._processes[who] = Fork(target=main, daemon=True)
        self._processes[who].start()

    def _end(self, *names):
        ended = [self._processes.pop(who) for who in names]
        for process in ended:
            send(process.pid, signal.SIGKILL)
        self._wait(lambda: all(process.poll() is not None for process in ended), "a kill")

    def _sleep(self, seconds):
        end = time.monotonic() + seconds
        self._wait(lambda: time.monotonic() >= end, "the clock")

    def _wait(self, condition, what):
        deadline = time.monotonic() + LONGEST_RECOVERY
        while not condition():
            time.sleep(0.01)
            self._follow()
            if time.monotonic() > deadline:
                raise Stuck(what)

    def _follow(self):
        for event in self._history.collect():
            if event["kind"] == "forward" and event["who"] == _TRAINERS[0]:
                self._step = event["step"]
                self._commits += event["version"] is not None
                self._published = event["version"] or self._published
            elif event["kind"] == "return":
                self._loaded = event.get("version", self._loaded)
        for who, process in self._processes.items():
            if (code := process.poll()) is not None:
                self._history.note("exit", who, pid=process.pid, code=code, expected=False)
                raise Stuck(f"{who}, which has ended")
