import contextlib

import pytest

from support.scripted_engine import ScriptedEngine


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def drive(stack):
    """drive(client, name) is an engine that the coordinator drives."""

    def drive(client, name, *, ranks=1, **options):
        engine = ScriptedEngine(ranks=ranks)
        stack.callback(engine.stop)
        client.add_engine(engine.url, name=name, **options)
        return engine

    return drive
