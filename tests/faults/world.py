"""The hosts, disks and processes of one run, and the means to start and end them."""

import contextlib
import functools
import multiprocessing
import os
import resource
import signal
import socket
import subprocess
from pathlib import Path

from faults import clients, engine, observers, points, power, visitor, workload
from faults.pace import Pause, shared
from faults.sandbox import RUN, Disk
from faults.schedule import HOSTS
from faults.workload import HOLDERS, HOST_OF, SIDECAR_OF, role_of
from support import gpu
from support.access import Secrets
from support.network import Network
from support.sidecar import EXECUTABLE, ROOT, memory_of

FAULT_POINTS = ROOT / "build/tests/faults/libfault_points.so"
_PORT = 7316
_DOUBLE = RUN / "double"


def _socket(who):
    return f"unix:{RUN}/{who}.sock"


def children(parent):
    for pid in filter(str.isdigit, os.listdir("/proc")):  # A glob may raise if one ends meanwhile.
        with contextlib.suppress(OSError):
            state, theirs = Path(f"/proc/{pid}/stat").read_text().rsplit(") ", 1)[1].split()[:2]
            if int(theirs) == parent and state != "Z":
                yield int(pid)


def _on_double(sidecar):
    """Each host has one of its four GPUs, which neighbours share."""
    return {
        "UNSTICK_CUDA_DRIVER": str(gpu.LIBRARY),
        "UNSTICK_NCCL": str(gpu.LIBRARY),
        "GPU_DOUBLE_FAULTS": str(_DOUBLE),
        "CUDA_VISIBLE_DEVICES": str(HOSTS.index(HOST_OF[sidecar])),
        "NCCL_HOSTID": sidecar,
    }


def send(pid, how):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, how)


class Fork(multiprocessing.get_context("fork").Process):
    """A restart then costs no imports."""

    def poll(self):
        return self.exitcode


class World:
    def __init__(self, history, logs, mode):
        self._history, self._logs, self.mode = history, logs, mode
        _DOUBLE.mkdir()
        for who in HOST_OF:
            (logs / f"{who}.log").unlink(missing_ok=True)
        self.network = Network()
        self.hosts = {host: self.network.add_host() for host in HOSTS if mode.host(host) == host}
        self.disks = {name: Disk(name, 96) for name in ("state", "weights")}
        self.synced = power.Synced(RUN / "synced")
        self._secrets = Secrets(RUN, ",".join(f"IP:{self.ip(host)}" for host in self.hosts))
        os.environ.update(self._secrets.of_client("read,publish"))
        self.weights_on_disk, self.within_host = False, "map"
        self.step, self.rollout, self.visit = Pause(), Pause(), Pause()
        self.awaited = shared(0)  # The version that the engines are wanted on now, if any.
        self.processes = {}
        self.superseded = []  # The ranks of earlier launches, with their names.
        self._launch = 0

    def ip(self, host):
        return self.hosts[self.mode.host(host)][0]

    def pid(self, who):
        """Of a sidecar's links, the newest."""
        if role_of(who) == "link":
            return max(self._links(who.replace("link", "sidecar")), default=None)
        process = self.processes.get(self.mode.process(who))
        return process and process.pid

    def start(self, who):
        """Unless it is running."""
        who = self.mode.process(who)
        if who in self.processes:
            return
        role = role_of(who)
        if role in ("coordinator", "sidecar"):
            self.processes[who] = self._spawn(who)
        elif role == "engine":
            self.processes[who] = self._fork(who, engine.serve, who, self.rollout)
        elif HOST_OF[who] == HOST_OF[SIDECAR_OF[who]]:
            self.processes[who] = self._fork(
                who, clients.subscribe, who, self.rollout, _socket(SIDECAR_OF[who])
            )
        else:
            streaming = functools.partial(clients.subscribe, transport="stream", deltas="always")
            self.processes[who] = self._fork(
                who, streaming, who, self.rollout, self._tcp(SIDECAR_OF[who])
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
        return self._fork(job.__name__, job, _socket(self.mode.process("coordinator")), *arguments)

    def start_visitor(self):
        sidecars = [_socket(who) for who in workload.named("sidecar")]
        return self.observe(visitor.visit, sidecars, self.visit)

    def lose_power(self, disk, dice):
        path = self.disks[disk].path
        self.synced.put(path, self.synced.survivors(path, dice))

    def crowd(self, who, stack):
        """Leaves it no descriptor, with clients waiting, until `stack` closes."""
        pid = self.pid(who)
        soft, hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (len(os.listdir(f"/proc/{pid}/fd")), hard))

        @stack.callback
        def relieve():
            for one in (pid, *children(pid)):  # A new link has inherited the limit.
                with contextlib.suppress(ProcessLookupError):
                    resource.prlimit(one, resource.RLIMIT_NOFILE, (soft, hard))

        for _ in range(20):
            client = stack.enter_context(socket.socket(socket.AF_UNIX))
            client.setblocking(False)
            client.connect_ex(_socket(self.mode.process(who)).removeprefix("unix:"))

    def probe(self, orderly=False):
        """Not at a sidecar that stores slices, which may outlast what the record speaks of."""
        sidecar = _socket(workload.STREAMING)
        return self.observe(observers.probe, sidecar, self.weights_on_disk, orderly)

    def failed_writes(self):
        logs = (self._logs / f"{who}.log" for who in HOLDERS)
        return sum(log.read_bytes().count(b"is NOT on disk") for log in logs)

    def add_engines(self):
        engines = {
            who: (f"http://{self.ip(HOST_OF[who])}:{engine.PORT}", _socket(SIDECAR_OF[who]))
            for who in workload.named("engine")
        }
        return self.observe(observers.add_engines, engines)

    def sample(self, version):
        """Returns the pids. Of a sidecar's links it takes the oldest, as the others come and go."""
        self.synced.forget_what_has_gone([disk.path for disk in self.disks.values()])
        links = {who: self._links(who) for who in workload.named("sidecar")}
        pids = {who: self.pid(who) for who in HOST_OF if role_of(who) != "link"}
        for who, theirs in links.items():
            self._history.note("links", who, count=len(theirs))
            pids[who.replace("sidecar", "link")] = min(theirs, default=None)
        pids = {who: pid for who, pid in pids.items() if pid}
        for who, pid in pids.items():
            process = self.mode.process(who)
            with contextlib.suppress(OSError, IndexError):  # A link may end at any time.
                figures = {
                    "memory": memory_of(pid, "RssAnon") + memory_of(pid, "RssShmem"),
                    "heap": points.heap_of(process, pid),
                    "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
                    "links": len(links.get(process, ())),
                    "on_gpu": self.mode.on_double,
                }
                self._history.note("sample", who, pid=pid, version=version, **figures)
        return pids

    def _links(self, sidecar):
        return list(children(pid)) if (pid := self.pid(sidecar)) else []

    def _tcp(self, who):
        return f"{self.ip(HOST_OF[who])}:{_PORT + (who == workload.NEIGHBOURS[1])}"

    def _command(self, who):
        words = ["--listen", _socket(who), "--listen", self._tcp(who), *self._secrets.flags]
        if who == self.mode.process("coordinator"):
            words += ["--state-dir", self.disks["state"].path]
            words += ["--peer-timeout", workload.PEER_TIMEOUT]
        else:
            words += ["--join", self._tcp("coordinator")]
        if who == "coordinator":
            return ["coordinator", *words]
        words += ["--name", who, "--lease", workload.LEASE, "--within-host", self.within_host]
        words += ["--device", "cuda:0" if self.mode.on_double else "cpu", "--threads", 1]
        words += ["--chunk-size", workload.CHUNK, "--bucket-size", workload.BUCKET]
        if who == workload.STREAMING:
            words += ["--receive", "stream"]
        if self.weights_on_disk:
            words += ["--weights-dir", self.disks["weights"].path / who]
        return ["serve", *words]

    def _spawn(self, who):
        command = [*self.hosts[HOST_OF[who]][1], EXECUTABLE, *self._command(who)]
        hooks = {"LD_PRELOAD": str(FAULT_POINTS), "FAULT_POINTS": str(points.folder_of(who))}
        hooks["SYNCED_FILES"] = str(self.synced.path)
        if self.mode.on_double and role_of(who) == "sidecar":
            hooks |= _on_double(who)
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

        process = Fork(target=main, daemon=True)
        process.start()
        return process

    def _log(self, who):
        return Path(self._logs, f"{who}.log").open("ab")
