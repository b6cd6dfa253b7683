"""How either client finds a sidecar, loses it, and comes back."""

import os
import signal

import numpy as np
import pytest

import unstick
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
    options = {"transport": transport, "connect_timeout": 0.5}
    with (
        client.Publisher(sidecar.address, seed=3, **options) as trainer,
        client.Subscriber(sidecar.address, **options) as engine,
    ):
        trainer.publish({"w": W}, 4)
        engine.load_into(target)
        before = trainer.publish({"w": W}, 5)
        sidecar.stop(signal.SIGKILL)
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


def test_a_stopped_sidecar_is_a_deadline_and_the_step_can_be_retried(client, sidecar):
    with client.Publisher(sidecar.address, timeout=0.1) as trainer:
        trainer.publish({"w": W}, 1)
        sidecar.process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(unstick.DeadlineError, match=f"the sidecar at {sidecar.address}"):
                trainer.publish({"w": W}, 2)
        finally:
            sidecar.process.send_signal(signal.SIGCONT)
        assert trainer.publish({"w": W}, 2) == 2
    assert same(fetch(sidecar)["w"], contract.stochastic(W, "w", tick=2))
