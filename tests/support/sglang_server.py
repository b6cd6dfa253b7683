"""Runs a real SGLang server on the CPU."""

import contextlib
import json
import multiprocessing
import os
import re
import runpy
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import requests

PROMPT = [(7 * i) % 250 + 1 for i in range(40)]
KEY = "admin-key-of-the-tests"
LOADER = ("--custom-weight-loader", "unstick.engines.sglang.load")

_FLAGS = """--device cpu --attention-backend torch_native --grammar-backend none --sleep-on-idle
--max-total-tokens 8192 --context-length 2048 --max-running-requests 16 --skip-server-warmup
--log-level-http warning""".split()  # noqa: SIM905

# Imports are most of a server's start, so servers are forked from a process that has done them.
_LAUNCHER = multiprocessing.get_context("forkserver")
_LAUNCHER.set_forkserver_preload(["support.sglang_on_cpu"])


def _serve(words, env, log):
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(env)
    import support.sglang_on_cpu  # noqa: F401  (If the launcher failed to, this tells why.)

    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *args, **kwargs: None
    sys.argv[1:] = words
    runpy.run_module("sglang.launch_server", run_name="__main__")


class Sglang:
    """`sglang serve --model-path MODEL FLAGS`, with its log in `directory`."""

    def __init__(self, directory, model, *flags, ranks=1, key=KEY, env=None):
        if [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]:
            raise RuntimeError("SGLang listens on every interface: use tools/test-engines")
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self.log = Path(directory) / f"sglang-{port}.log"
        self.ranks = ranks
        words = ["--model-path", model, "--port", port, "--tp-size", ranks, *_FLAGS, *flags]
        words += ["--admin-api-key", key] if key else []
        self._launch = ([*map(str, words)], env or {}, self.log)
        self.start()

    def start(self):
        self.log.touch()
        self._process = _LAUNCHER.Process(target=_serve, args=self._launch)
        self._process.start()
        deadline = time.monotonic() + 240
        try:
            while self._process.is_alive() and time.monotonic() < deadline:
                with contextlib.suppress(requests.ConnectionError):
                    if not self.is_paused():
                        return
                time.sleep(0.1)
            raise RuntimeError(f"SGLang did not start:\n{self.log.read_text()[-6000:]}")
        except BaseException:
            self.kill()
            raise

    def kill(self):
        if self._process.is_alive():
            family = psutil.Process(self._process.pid).children(recursive=True)
            mapped = "".join(Path(f"/proc/{child.pid}/maps").read_text() for child in family)
            os.killpg(self._process.pid, signal.SIGKILL)
            for file in re.findall(r"/dev/shm/sgl\S+", mapped):
                Path(file).unlink(missing_ok=True)
        self._process.join()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()

    def _call(self, method, path, timeout=120, **options):
        with requests.Session() as session:
            session.trust_env = False
            session.headers["Authorization"] = f"Bearer {KEY}"
            return session.request(method, self.url + path, timeout=timeout, **options)

    def post(self, path, **body):
        response = self._call("POST", path, json=body)
        assert response.ok, response.text
        return response

    def is_paused(self):
        return self._call("GET", "/ready").status_code == 503

    def label(self):
        return self._call("GET", "/model_info").json()["weight_version"]

    def fault(self, *faults):
        """Replaces the faults of `sglang_faults`."""
        self.post("/get_weights_by_name", name=f"faults:{json.dumps(faults)}")

    def _request(self, prompt, tokens):
        sampling = {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True}
        return {"input_ids": prompt, "sampling_params": sampling}

    def generate(self, prompt=PROMPT, tokens=4, **options):
        request = self._request(prompt, tokens) | options
        return self.post("/generate", **request).json()["meta_info"]

    def stream(self, tokens, **options):
        """A long request. It yields what the server says of it after each token."""
        request = self._request(PROMPT[::-1], tokens) | {"stream": True} | options
        with self._call("POST", "/generate", json=request, stream=True) as response:
            for line in response.iter_lines(chunk_size=None):
                if line.startswith(b"data: {"):
                    yield json.loads(line.removeprefix(b"data: "))["meta_info"]

    def logprobs(self, **options):
        """Of the likeliest tokens. Equal weights, ranks and cached prefixes give equal ones."""
        reply = self.generate(return_logprob=True, top_logprobs_num=5, **options)
        return reply["output_top_logprobs"]


@contextlib.contextmanager
def traffic(server, **options):
    """Overlapping requests, so that the server is never idle by itself. It yields the replies."""
    replies, done = [], threading.Event()

    def ask(tokens):
        while not done.is_set():
            replies.append(server.generate(PROMPT[tokens:], tokens, **options))

    with ThreadPoolExecutor() as pool:
        askers = [pool.submit(ask, tokens) for tokens in (2, 3, 5, 7)]
        try:
            yield replies
        finally:
            done.set()
        for asker in askers:
            asker.result()


def versions(reply):
    return [span["version"] for span in reply["weight_versions"]]
