"""A run of the tiny model's weights, and the traffic that an engine gets meanwhile."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

import unstick
from support.sidecar import eventually
from support.vllm_server import masters


class Run(contextlib.ExitStack):
    """Step N has the same weights in every run."""

    def __init__(self, sidecar, model, directory, name="default"):
        super().__init__()
        self.sidecar, self._model, self._directory = sidecar, model, directory
        self.client = self.enter_context(unstick.Client(sidecar.address, run=name, timeout=60))
        self._publisher = self.enter_context(unstick.Publisher(sidecar.address, run=name))

    def another(self, name):
        return Run(self.sidecar, self._model, self._directory, name)

    def add(self, server, **options):
        return self.client.add_engine(server.url, **{"name": "rollout"} | options)

    def publish(self, step):
        return self._publisher.publish(masters(self._model, step), step=step)

    def publish_renamed(self, step, rename):
        """Rounding depends on names, so it comes first."""
        weights = {}
        for name, tensor in masters(self._model, step).items():
            if name != "lm_head.weight":
                served = torch.empty_like(tensor, dtype=torch.bfloat16)
                unstick.round_into(served, tensor, name=name, step=step)
                weights[rename(name)] = served.float()
        return self._publisher.publish(weights, step=step)

    def deliver(self, step):
        """The engine's status, once it serves that step."""
        return self.settle(self.publish(step))

    def settle(self, version=None):
        (engine,) = self.client.wait_for_engines(version, timeout=60)
        return engine

    def engine(self, name="rollout"):
        return next(engine for engine in self.client.engines() if engine.name == name)

    def until(self, condition, name="rollout"):
        return eventually(lambda: condition(engine := self.engine(name)) and engine)

    def pull(self, version):
        """A folder that an engine can start from. It lasts when the version's weights are gone."""
        folder = self._directory / f"version-{version}"
        if not folder.exists():
            self.sidecar.cli("pull", folder, "--version", version)
        for file in self._model.iterdir():
            if file.suffix != ".safetensors" and not (folder / file.name).exists():
                (folder / file.name).symlink_to(file)
        return folder


@contextlib.contextmanager
def traffic(server, clients=2, **options):
    """Yields the growing list of answers. Any request that fails fails the test."""
    answers, stop = [], threading.Event()

    def ask():
        while not stop.is_set():
            answers.append(server.complete(**options))

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(ask) for _ in range(clients)]
        try:
            yield answers
        finally:
            stop.set()
        for client in asking:
            client.result()


def versions_of(answer):
    return [span["version"] for span in answer["weight_versions"]]
