import contextlib
import functools

import pytest

from support.vllm_run import Run
from support.vllm_server import Vllm, tiny_model


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def start_vllm(model, tmp_path_factory):
    """start_vllm(*flags, **options) is a server of the tiny model, for a `with`."""
    logs = tmp_path_factory.mktemp("logs")
    return lambda *flags, folder=model, **options: Vllm(logs, folder, *flags, **options)


@pytest.fixture
def run(sidecar, model, tmp_path):
    with Run(sidecar, model, tmp_path) as run:
        yield run


@pytest.fixture(scope="session")
def shared_server(start_vllm):
    """One rank has the backend, and reloads directly. Two have none, and reload layerwise."""
    with contextlib.ExitStack() as stack:

        @functools.cache
        def shared_server(ranks):
            flags = ["--weight-transfer-config", '{"backend": "unstick"}'] if ranks == 1 else []
            env = {} if ranks == 1 else {"VLLM_RELOAD_MODE": "layerwise"}
            return stack.enter_context(start_vllm(*flags, ranks=ranks, env=env))

        yield shared_server


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def server(request, shared_server):
    server = shared_server(request.param)
    yield server
    for rank in range(server.ranks):
        server.rpc("break_loading", "mend", "", rank)


@pytest.fixture(scope="session")
def fresh(start_vllm):
    """What a new server answers, started from `unstick pull` of a version, or the current one."""
    answers = {}

    def fresh(run, ranks, number=0):
        version = run.client.versions()[number - 1]
        key = version.digest, ranks
        if key not in answers:
            with start_vllm(folder=run.pull(version), ranks=ranks) as server:
                answers[key] = server.logprobs()
        return answers[key]

    return fresh
