"""A scriptable server in vLLM's dialect, for the driver's decisions under faults.

It proves nothing about the dialect itself: tests/engines does that, with the real servers.
"""

import json
import threading
import urllib.parse
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

import unstick
from support.weights import BF16

SHAPES = {"a": (64, 64), "b": (7,)}


class Rank:
    def __init__(self, rank, world_size, names):
        self.place = {"rank": rank, "world_size": world_size}
        self.weights = {name: np.zeros(SHAPES[name[-1]], BF16) for name in names}
        self.digests = {}
        self.version = None
        self.subscriber = None

    def obey(self, order, fault):
        if self.subscriber is None:
            self.subscriber = unstick.Subscriber(
                order["address"], run=order["run"], name=order["name"], **self.place
            )
        names = {name: order["names"].get(name, name) for name in SHAPES}
        names = {ours: theirs for ours, theirs in names.items() if theirs is not None}
        report = {"read_back": len(names)}
        if order["action"] == "match":
            report["unmatched"] = [n for n, theirs in names.items() if theirs not in self.weights]
            report["unfilled"] = sorted(set(self.weights) - set(names.values()))
            if not report["unmatched"]:
                self.subscriber.declare({n: self.weights[theirs] for n, theirs in names.items()})
        elif order["action"] == "load" and fault != "does nothing":
            self.version = None
            for ours, theirs in names.items():
                self.subscriber.load_part({ours: self.weights[theirs]}, version=order["version"])
                if fault == "fails midway":
                    report["error"] = "out of memory"
                    break
                if isinstance(fault, dict):
                    report |= fault
                    break
            else:
                self.version = order["version"]
                self.digests = {name: unstick.digest(w) for name, w in self.weights.items()}
        elif order["action"] == "verify":
            for name, digest in self.digests.items():
                if unstick.digest(self.weights[name]) != digest:
                    self.version, report["error"] = None, f"'{name}' has changed"
        if fault != "is silent":
            self.subscriber.report(order["request"], version=self.version, **report)


class ScriptedEngine:
    """`routes` may be changed, and `faults` maps a rank to what goes wrong in its loads.

    That may also be the fields of the report with which they fail.
    """

    def __init__(
        self,
        ranks=1,
        names=tuple(SHAPES),
        api_key=None,
        on_load=lambda: None,
        address=("127.0.0.1", 0),
    ):
        self.calls = []
        self.faults = {}
        self.hangs_up = lambda path: False  # After its answer, and with no warning.
        self.on_load = on_load
        self.api_key = api_key
        self._host, self.port = address
        self._world_size, self._names = ranks, names
        self.routes = {
            "/v1/models": lambda _: {"data": [{"owned_by": "vllm"}]},
            "/version": lambda _: {"version": "0.35.0"},
            "/server_info": lambda _: {"vllm_config": {}},
            "/is_paused": lambda _: {"is_paused": self.paused},
            "/is_sleeping": lambda _: {"is_sleeping": self.paused},
            "/weight_info": lambda _: {"weight_version": self.label},
            "/sleep": lambda _: setattr(self, "paused", True),
            "/pause": lambda _: setattr(self, "paused", True),
            "/wake_up": lambda _: setattr(self, "paused", self.asleep),
            "/reset_prefix_cache": lambda _: {"success": True},
            "/update_weight_version": lambda body: setattr(self, "label", body["new_version"]),
            "/collective_rpc": self._rpc,
        }
        self.start()

    @property
    def url(self):
        return f"http://{self._host}:{self.port}"

    def holds(self, served):
        return all(
            np.array_equal(weights.view(np.uint16), served[name[-1]])
            for rank in self.ranks
            for name, weights in rank.weights.items()
        )

    def make_rank(self, rank, world_size):
        return Rank(rank, world_size, self._names)

    def answer(self, path, body):
        return self.routes[path](body)

    def start(self):
        self.ranks = [self.make_rank(rank, self._world_size) for rank in range(self._world_size)]
        self.paused = self.asleep = False
        self.label = "default"
        self._server = ThreadingHTTPServer((self._host, self.port), _Handler)
        self._server.engine = self
        self._server.handle_error = lambda *_: None  # A driver hangs up when it is stopped.
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        for rank in self.ranks:
            if rank.subscriber is not None:
                rank.subscriber.close()

    def _rpc(self, body):
        if body["method"] == "__dir__":
            return {"results": [["unstick"]] * len(self.ranks)}
        order = json.loads(body["args"][0])
        if order["action"] == "state":
            holds = self.ranks[0].version is not None
            return {"results": [{"asleep": self.asleep, "holds": holds}]}
        loads = order["action"] == "load"
        if loads:
            self.calls.append("load" if self.paused else "load while serving")
            self.on_load()
        results = []
        for number, rank in enumerate(self.ranks):
            try:
                rank.obey(order, self.faults.get(number) if loads else None)
            except unstick.UnstickError as error:
                results.append({"error": str(error)})
        return {"results": results}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        engine = self.server.engine
        path = urllib.parse.urlsplit(self.path).path
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        if self.command == "POST" and path != "/collective_rpc":
            engine.calls.append(self.path)
        if engine.api_key and self.headers["Authorization"] != f"Bearer {engine.api_key}":
            code, answer = 401, {}
        elif path not in engine.routes:
            code, answer = 404, {}
        else:
            code, answer = 200, engine.answer(path, body)
        if isinstance(answer, tuple):
            code, answer = answer
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        self.close_connection |= engine.hangs_up(path)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *words):
        pass
