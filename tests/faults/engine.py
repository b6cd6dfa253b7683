"""An engine in a process of its own, which notes whatever it would answer a request with."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import unstick
from faults import points, workload
from faults.clients import DEADLINES, blank_ranks
from support.scripted_engine import ScriptedEngine

PORT = 8000
_LONGEST_DRAIN = 0.1  # The coordinator then lets it serve for three times its pause.
_DECLARING = "engine-1"  # The other's sidecar must learn its slices from its first load.


class _Rank:
    """Obeys as unstick.engines.worker does, but loads in place, a tensor at a time."""

    def __init__(self, shards, on_write, declares, **place):
        self._shards, self._on_write, self._place = shards, on_write, place
        self._must_declare = declares
        self.subscriber = self.version = None

    def obey(self, order, _fault):
        self.subscriber = self.subscriber or unstick.Subscriber(
            order["address"], name=order["name"], **self._place, **DEADLINES
        )
        error = ""
        try:
            if order["action"] == "load":
                self._load(order["version"])
        except unstick.UnstickError as failure:
            error = str(failure)
        read_back = len(self._shards) if self.version else 0
        self.subscriber.report(
            order["request"], version=self.version, read_back=read_back, error=error
        )

    def _load(self, version):
        self.version = None
        if self._must_declare:
            self.subscriber.declare(self._shards)
            self._must_declare = False
        for names in (("embed", "frozen"), ("experts", "router")):
            try:
                self.subscriber.load_part({n: self._shards[n] for n in names}, version=version)
            finally:
                self._on_write()
            points.reach("engine.writing")
        self.version = version


class _Engine(ScriptedEngine):
    def __init__(self, note, who, rollout):
        self._rollout, self._declares = rollout, who == _DECLARING
        self._note, self._weights, self._last = note, blank_ranks(who), None
        self._lock = threading.Lock()
        self._workers = ThreadPoolExecutor(1)  # As in vLLM, orders wait in line.
        super().__init__(ranks=len(self._weights), address=("", PORT))

    def make_rank(self, rank, world_size):
        place = {"rank": rank, "world_size": world_size}
        return _Rank(self._weights[rank], self._serve, self._declares, **place)

    def answer(self, path, body):
        self.calls.clear()
        if path == "/collective_rpc":
            return self._workers.submit(super().answer, path, body).result()
        if path == "/sleep" and not self.paused:
            self._rollout.take(_LONGEST_DRAIN)
        with self._lock:
            answer = super().answer(path, body)
        self._serve()
        return answer

    def _serve(self):
        """Called after every change, so no state in which it would answer goes unseen."""
        with self._lock:
            state = None if self.paused else (self.label, workload.bits_of(self._weights))
            if state not in (None, self._last):
                self._note("serve", label=state[0], bits=state[1])
            self._last = state


def serve(note, who, rollout):
    _Engine(note, who, rollout)
    signal.pause()
