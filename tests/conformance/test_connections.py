"""How either client finds a sidecar, loses it, and comes back."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unstick
from conformance import cpp_client
from support import contract
from support.weights import BF16, fetch, masters, publish, same

W = masters(3000)


def test_no_sidecar_at_the_address(client, short_path):
    nobody = f"unix:{short_path}/nobody"
    for kind in (client.Publisher, client.Subscriber):
        with pytest.raises(unstick.UnavailableError, match=f"no sidecar answered at {nobody}"):
            kind(nobody, connect_timeout=0.05)


def test_bad_options_are_named_at_once(client, sidecar):
    for kind in (client.Publisher, client.Subscriber):
        with pytest.raises(unstick.RefusedError, match="rank 2 is not below"):
            kind(sidecar.address, rank=2, world_size=2)
        with pytest.raises(unstick.RefusedError, match="timeout must be from 0"):
            kind(sidecar.address, timeout=-1)
    with pytest.raises(unstick.RefusedError, match="lease must be from 0"):
        client.Subscriber(sidecar.address, lease=-1)


def test_without_shared_memory_it_streams_and_says_so(client, sidecar):
    os.unlink(sidecar.address.removeprefix("unix:") + ".fd")
    with pytest.warns(unstick.UnstickWarning, match="streamed over gRPC"):
        trainer = client.Publisher(sidecar.address)
    with trainer:
        assert trainer.publish({"w": W}, 1) == 1
    with pytest.raises(unstick.RefusedError, match="cannot share memory"):
        client.Subscriber(sidecar.address, transport="shared")


def test_a_crash_keeps_the_record_and_a_reconnect_restores_the_weights(client, sidecar, transport):
    target = {"w": np.zeros(W.shape, BF16)}
    impatient = {"connect_timeout": 1} if transport == "shared" else {}
    with (
        client.Publisher(sidecar.address, seed=3, transport=transport, **impatient) as trainer,
        client.Subscriber(sidecar.address, transport=transport) as engine,
    ):
        trainer.publish({"w": W}, 4)
        engine.load_into(target)
        before = trainer.publish({"w": W}, 5)
        sidecar.stop(signal.SIGKILL)
        if transport == "shared":  # Once is enough, since it waits out the connect_timeout.
            with pytest.raises(unstick.UnavailableError):
                trainer.publish({"w": W}, 5)

        sidecar.start()
        current = sidecar.run_status()["current"]
        assert (current["digest"], current["weights_held"]) == (before.digest, False)
        with pytest.raises(unstick.NotFoundError, match="gone: the coordinator has restarted"):
            engine.load_into(target, timeout=0)
        with pytest.raises(unstick.RefusedError, match="seed is 0, not 3"):
            publish(sidecar, {"w": W}, 5, seed=0)

        assert trainer.publish({"w": W}, 5) == engine.load_into(target) == before
        assert trainer.publish({"w": W}, 5).epoch == 1
        assert same(target["w"], contract.stochastic(W, "w", seed=3, tick=5))


def test_a_version_of_a_lost_ledger_is_not_taken_for_one_of_the_new(client, sidecar):
    target = {"w": np.zeros(W.shape, BF16)}
    publish(sidecar, {"w": W}, 1)
    with (
        client.Subscriber(sidecar.address) as engine,
        client.Subscriber(sidecar.address, name="in-parts") as in_parts,
    ):
        old = engine.load_into(target)
        in_parts.load_part(target, version=old)
        sidecar.stop(signal.SIGKILL)
        shutil.rmtree(sidecar.directory)
        sidecar.start()
        new = publish(sidecar, {"w": W}, 12)
        assert old.number == new.number == 1

        in_parts.report(version=1, read_back=1)
        assert sidecar.subscriber("in-parts")["held"] is None
        with pytest.raises(unstick.NotFoundError, match="that version 1 is not run 'default'"):
            engine.load_into(target, version=old)
        for newer_than in (1, old):  # The number stands for the version that was loaded last.
            assert engine.load_into(target, newer_than=newer_than, timeout=10).step == 12
        with pytest.raises(unstick.DeadlineError, match="a version above 1"):
            engine.load_into(target, newer_than=1, timeout=0)


def test_a_stopped_sidecar_is_a_deadline_and_the_step_can_be_retried(serve):
    """The clients wait side by side, since each gives the sidecar three seconds of grace."""

    def stall(client, sidecar):
        with client.Publisher(sidecar.address, timeout=0.1) as trainer:
            trainer.publish({"w": W}, 1)
            sidecar.process.send_signal(signal.SIGSTOP)
            os.waitpid(sidecar.process.pid, os.WUNTRACED)
            try:
                with pytest.raises(unstick.DeadlineError, match=f"sidecar at {sidecar.address}"):
                    trainer.publish({"w": W}, 2)
            finally:
                sidecar.process.send_signal(signal.SIGCONT)
            assert trainer.publish({"w": W}, 2) == 2
        assert same(fetch(sidecar)["w"], contract.stochastic(W, "w", tick=2))

    with ThreadPoolExecutor() as pool:
        list(pool.map(stall, [unstick, cpp_client], [serve(), serve()]))
