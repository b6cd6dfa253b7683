"""Forked children, of a process of their own, since pytest's may have used gRPC."""

import subprocess
import sys

import pytest

from support.weights import masters, publish

PROGRAM = """
import gc, os, signal, sys, warnings
import grpc, ml_dtypes, numpy, unstick

warnings.simplefilter("ignore", DeprecationWarning)  # Python's own, on forking with threads.
address = sys.argv[1]

def load(subscriber):
    return subscriber.load_into({"w": numpy.zeros(9, ml_dtypes.bfloat16)})

def anew():
    with unstick.Subscriber(address, name="child") as subscriber:
        load(subscriber)

def in_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            action()
            print("works", flush=True)
        except unstick.UnstickError as error:
            print(error, flush=True)
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
"""


@pytest.fixture
def outcomes(sidecar, monkeypatch):
    monkeypatch.delenv("GRPC_VERBOSITY", raising=False)
    publish(sidecar, {"w": masters(9)})

    def outcomes(program):
        command = [sys.executable, "-c", PROGRAM + program, sidecar.address]
        result = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout.splitlines()

    return outcomes


def test_beside_an_open_stream_a_child_is_refused_and_harms_nothing(sidecar, outcomes):
    new, inherited, asked, *closed = outcomes("""
with unstick.Subscriber(address, name="parent") as parent, unstick.Client(address) as client:
    for action in (anew, lambda: load(parent), client.status, parent.close, client.close):
        in_child(action)  # It also leaves this block.
        assert load(parent) == 1
    assert [one.name for one in client.status().subscribers if one.connected] == ["parent"]
""")
    assert "forked while its parent had" in new
    assert '"spawn"' in new
    assert "this Subscriber belongs to the process that this one was forked from" in inherited
    assert "forked from" in asked
    assert closed == ["works"] * 2


def test_otherwise_a_child_can_connect(outcomes):
    found = outcomes("""
in_child(anew)
anew()
in_child(anew)
client = unstick.Client(address)

def without_the_client():
    global client
    del client
    gc.collect()
    anew()

for action in (anew, without_the_client):
    client.status()
    in_child(action)
client.status()
""")
    assert found == ["works"] * 4


def test_a_fork_just_after_the_last_close_does_not_hang(outcomes):
    assert outcomes("""
import random, time

random.seed(1)
for _ in range(300):
    signal.alarm(60)
    anew()
    time.sleep(random.random() / 1000)
    for _ in range(2):
        os.waitpid(os.fork() or os._exit(0), 0)
print("works")
""") == ["works"]
