"""Subscribers that stall, die or claim too much."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import unstick
from support import contract, wire
from support.sidecar import eventually
from support.weights import BF16, fetch, masters, publish, same
from unstick.v1 import model_pb2

W = masters(1000)


def digest_of(step):
    return contract.digest(contract.stochastic(W, "w", tick=step))


def held(sidecar):
    return [v["version"] for v in sidecar.json("versions") if v["weights_held"]]


def test_an_acknowledgement_without_a_copy_fails(sidecar):
    publish(sidecar, {"w": W}, 1)
    publish(sidecar, {"w": W}, 2)
    with wire.subscriber(sidecar) as engine:
        wire.start_load(engine, W.size)
        failure = wire.acknowledge(engine, digest_of(1)).failure
        assert failure.code == grpc.StatusCode.DATA_LOSS.value[0]
        assert "'w' differs from version 2" in failure.message
        wire.start_load(engine, W.size)
        assert "0 bytes of digests" in wire.acknowledge(engine, None).failure.message
        assert sidecar.run_status()["subscribers"][0]["held"] is None


@pytest.mark.parametrize("claim", ["read-back", "received", "unverified"])
def test_the_status_reports_no_more_than_was_checked(sidecar, claim):
    publish(sidecar, {"w": W}, 1)
    number = model_pb2.Verification.Value("VERIFICATION_" + claim.upper().replace("-", "_"))
    with wire.subscriber(sidecar) as engine:
        wire.start_load(engine, W.size)
        (status,) = sidecar.run_status()["subscribers"]
        assert (status["loading"], status["held"]) == (1, None)
        digest = None if claim == "unverified" else digest_of(1)
        assert wire.acknowledge(engine, digest, number).HasField("acknowledged")
        (status,) = sidecar.run_status()["subscribers"]
        assert (status["loading"], status["held"], status["verification"]) == (None, 1, claim)


def test_one_slow_reader_keeps_its_version_and_delays_nobody(sidecar):
    # With no patience at all, the trainer would end the lease if it needed the buffer.
    with unstick.Publisher(sidecar.address, timeout=0) as trainer, wire.subscriber(sidecar) as slow:
        trainer.publish({"w": W}, 1)
        wire.start_load(slow, W.size)
        for step in range(2, 8):
            trainer.publish({"w": W}, step)
        assert held(sidecar) == [1, 7]
        assert (
            sidecar.json("pull", sidecar.directory / "old.safetensors", "--version", 1)["step"] == 1
        )
        assert wire.acknowledge(slow, digest_of(1)).HasField("acknowledged")
        assert held(sidecar) == [7]


def test_a_load_that_outlives_its_lease_fails(sidecar):
    publish(sidecar, {"w": W}, 1)
    with wire.subscriber(sidecar) as slow:
        wire.start_load(slow, W.size, lease_seconds=1)
        over = time.monotonic() + 1  # The sidecar starts its count after the coordinator.
        publish(sidecar, {"w": W}, 2)
        eventually(lambda: held(sidecar) == [2] and time.monotonic() > over)
        assert "outlived its lease of 1 s" in wire.acknowledge(slow, digest_of(1)).failure.message


def test_slow_readers_of_many_versions_hold_nobody_up_while_the_budget_lasts(sidecar):
    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(unstick.Publisher(sidecar.address, timeout=0))
        readers = [stack.enter_context(wire.subscriber(sidecar)) for _ in range(4)]
        for step, reader in enumerate(readers, 1):
            trainer.publish({"w": W}, step)
            wire.start_load(reader, W.size, lease_seconds=3600)
        for step in range(5, 9):
            trainer.publish({"w": W}, step)
        assert sidecar.json("status")["sidecar"]["memory_used"] == 6 * 2048
        for step, reader in enumerate(readers, 1):
            assert wire.acknowledge(reader, digest_of(step)).HasField("acknowledged")


def test_parts_renew_one_lease_which_ends_when_they_stop(sidecar):
    publish(sidecar, {"w": W}, 1)
    out = {"w": np.zeros(W.size, BF16)}
    with unstick.Subscriber(sidecar.address, lease=2) as engine, ThreadPoolExecutor() as pool:
        engine.load_part(out, version=1)
        long_past = time.monotonic() + 3
        newer = pool.submit(publish, sidecar, {"w": W}, 2)  # However slow, it delays no renewal.

        def outlasts_the_first_lease():
            is_last = newer.done() and time.monotonic() > long_past
            assert engine.load_part(out, version=1) == 1
            return is_last

        eventually(outlasts_the_first_lease)
        assert newer.result() == 2
        eventually(lambda: held(sidecar) == [2])
        with pytest.raises(unstick.NotFoundError, match="version 1 of run 'default' are gone"):
            engine.load_part(out, version=1)


def test_under_a_full_budget_stalled_readers_lose_their_lease_and_the_wait_is_shown(serve):
    sidecar = serve("--chunk-size", "4096", "--memory-budget", str(3 * 2048 + 4 * 4096 + 2000))
    with (
        unstick.Publisher(sidecar.address, timeout=1) as trainer,
        wire.subscriber(sidecar, name="first") as first,
        wire.subscriber(sidecar, name="second") as second,
    ):
        for step, reader in enumerate([first, second], 1):
            trainer.publish({"w": W}, step)
            wire.start_load(reader, W.size, lease_seconds=3600)
        for step in range(3, 6):
            assert trainer.publish({"w": W}, step) == step
        assert sidecar.json("status")["sidecar"]["memory_used"] == 3 * 2048
        with unstick.Client(sidecar.address) as client:
            assert eventually(lambda: client.waited_for(4)) == "'first', 'second'"
        assert "lost its lease" in wire.acknowledge(first, digest_of(1)).failure.message
        assert wire.acknowledge(second, digest_of(2)).HasField("acknowledged")
    assert same(fetch(sidecar)["w"], contract.stochastic(W, "w", tick=5))


def test_a_reader_that_dies_frees_its_version_and_holds_nothing(sidecar):
    publish(sidecar, {"w": W}, 1)
    with wire.subscriber(sidecar) as dying:
        wire.start_load(dying, W.size)
        publish(sidecar, {"w": W}, 2)
    eventually(lambda: not sidecar.run_status()["subscribers"][0]["connected"])
    (status,) = sidecar.run_status()["subscribers"]
    assert (status["held"], status["error"]) == (None, "it disconnected during a load")
    assert held(sidecar) == [2]
