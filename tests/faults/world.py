"""The hosts, disks and processes of one run, and the means to start and end them."""

import contextlib
import functools
import multiprocessing
import os
import signal
import subprocess
from pathlib import Path

from faults import clients, engine, observers, points, workload
from faults.pace import Pause, shared
from faults.sandbox import RUN, Disk
from faults.schedule import HOLDERS, HOSTS
from faults.workload import HOST_OF, role_of
from support.access import Secrets
from support.network import Network
from support.sidecar import EXECUTABLE, ROOT, memory_of

FAULT_POINTS = ROOT / "build/tests/faults/libfault_points.so"
_PORT = 7316


def _socket(who):
    return f"unix:{RUN}/{who}.sock"


def _children(parent):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, theirs = stat.read_text().rsplit(") ", 1)[1].split()[:2]
            if int(theirs) == parent and state != "Z":
                yield int(stat.parent.name)


def send(pid, how):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, how)


class _Fork(multiprocessing.get_context("fork").Process):
    """A restart then costs no imports."""

    def poll(self):
        return self.exitcode


class World:
    def __init__(self, history, logs):
        self._history, self._logs = history, logs
        for who in HOST_OF:
            (logs / f"{who}.log").unlink(missing_ok=True)
        self.network = Network()
        self.hosts = {host: self.network.add_host() for host in HOSTS}
        self.disks = {name: Disk(name, 96) for name in ("state", "weights")}
        self._secrets = Secrets(RUN, ",".join(f"IP:{self.ip(host)}" for host in HOSTS))
        os.environ.update(self._secrets.of_client("read,publish"))
        self.weights_on_disk = False
        self.step, self.rollout = Pause(), Pause()
        self.processes = {}
        self.superseded = []  # The ranks of earlier launches, with their names.
        self._launch = 0

    def ip(self, host):
        return self.hosts[host][0]

    def pid(self, who):
        if role_of(who) != "link":
            return self.processes[who].pid if who in self.processes else None
        sidecar = self.pid(f"sidecar-{HOST_OF[who]}")
        return max(_children(sidecar), default=None) if sidecar else None

    def start(self, who):
        role, host = role_of(who), HOST_OF[who]
        if role in ("coordinator", "sidecar"):
            self.processes[who] = self._spawn(who)
        elif role == "engine":
            self.processes[who] = self._fork(who, engine.serve, who, self.rollout)
        elif who == "subscriber-0":
            self.processes[who] = self._fork(
                who, clients.subscribe, who, self.rollout, _socket(f"sidecar-{host}")
            )
        else:
            streaming = functools.partial(clients.subscribe, transport="stream", deltas="always")
            self.processes[who] = self._fork(
                who, streaming, who, self.rollout, f"{self.ip('b')}:{_PORT}"
            )

    def launch(self, first_step):
        """The ranks of the launch before live on."""
        self._launch += 1
        ranks = workload.named("trainer")
        steps = shared(*[first_step] * len(ranks))
        for rank, who in enumerate(ranks):
            if who in self.processes:
                self.superseded.append((who, self.processes[who]))
            address = _socket(f"sidecar-{HOST_OF[who]}")
            self.processes[who] = self._fork(
                who, clients.train, address, self._launch, rank, steps, self.step
            )

    def observe(self, job, *arguments):
        return self._fork(job.__name__, job, _socket("coordinator"), *arguments)

    def probe(self, orderly=False):
        return self.observe(observers.probe, _socket("sidecar-c"), self.weights_on_disk, orderly)

    def failed_writes(self):
        logs = (self._logs / f"{who}.log" for who in HOLDERS)
        return sum(log.read_bytes().count(b"is NOT on disk") for log in logs)

    def add_engines(self):
        hosts = {who: HOST_OF[who] for who in workload.named("engine")}
        engines = {
            who: (f"http://{self.ip(host)}:{engine.PORT}", _socket(f"sidecar-{host}"))
            for who, host in hosts.items()
        }
        return self.observe(observers.add_engines, engines)

    def sample(self, version):
        """Returns the pids."""
        pids = {who: pid for who in HOST_OF if (pid := self.pid(who))}
        for who, pid in pids.items():
            with contextlib.suppress(OSError, IndexError):  # A link may end at any time.
                figures = {
                    "memory": memory_of(pid, "RssAnon") + memory_of(pid, "RssShmem"),
                    "heap": points.heap_of(who, pid),
                    "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
                }
                self._history.note("sample", who, pid=pid, version=version, **figures)
        return pids

    def _command(self, who):
        host = HOST_OF[who]
        words = ["--listen", _socket(who), "--listen", f"{self.ip(host)}:{_PORT}"]
        words += self._secrets.flags
        if who == "coordinator":
            words += [
                "--state-dir",
                self.disks["state"].path,
                "--peer-timeout",
                workload.PEER_TIMEOUT,
            ]
            return ["coordinator", *words]
        words += ["--join", f"{self.ip('head')}:{_PORT}", "--name", who, "--lease", workload.LEASE]
        words += ["--device", "cpu", "--threads", 1]
        words += ["--chunk-size", workload.BUCKET, "--bucket-size", workload.BUCKET]
        if self.weights_on_disk:
            words += ["--weights-dir", self.disks["weights"].path / host]
        return ["serve", *words]

    def _spawn(self, who):
        command = [*self.hosts[HOST_OF[who]][1], EXECUTABLE, *self._command(who)]
        hooks = {"LD_PRELOAD": str(FAULT_POINTS), "FAULT_POINTS": str(points.folder_of(who))}
        with self._log(who) as log:
            return subprocess.Popen(
                list(map(str, command)), stdout=log, stderr=log, env=os.environ | hooks
            )

    def _fork(self, who, job, *arguments):
        def main():
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            with self._log(who) as log:
                os.dup2(log.fileno(), 2)
            if who in HOST_OF:
                self.network.move_to(self.ip(HOST_OF[who]))
            os.environ["FAULT_POINTS"] = str(points.folder_of(who))
            job(functools.partial(self._history.note, who=who), *arguments)

        process = _Fork(target=main, daemon=True)
        process.start()
        return process

    def _log(self, who):
        return Path(self._logs, f"{who}.log").open("ab")
