"""A version is its ledger, number and digest: a server may come back with other versions."""

import shutil

import numpy as np
import pytest

import unstick
from support.weights import BF16, masters, publish


def commit(sidecar, *steps):
    return [publish(sidecar, {"w": masters(8, seed=step)}, step) for step in steps]


def target():
    return {"w": np.zeros(8, BF16)}


@pytest.fixture(params=["empty", "copy"])
def lose_versions(request, sidecar, tmp_path):
    """Commits version 1. The function then restarts the server with no state, or with only that."""
    commit(sidecar, 1)
    sidecar.stop()
    copy = shutil.copytree(sidecar.directory, tmp_path / "copy")
    sidecar.start()

    def lose():
        sidecar.stop()
        shutil.rmtree(sidecar.directory)
        if request.param == "copy":
            shutil.copytree(copy, sidecar.directory)
        sidecar.start()
        if request.param == "empty":
            commit(sidecar, 1)

    return lose


@pytest.mark.parametrize("plain", [False, True])
def test_a_loop_with_newer_than_goes_on_with_the_new_versions(sidecar, lose_versions, plain):
    commit(sidecar, 2, 3, 4)
    with unstick.Subscriber(sidecar.address) as subscriber:
        old = subscriber.load_into(target())
        lose_versions()
        (new,) = commit(sidecar, 12)
        loaded = subscriber.load_into(target(), newer_than=int(old) if plain else old, timeout=10)
        assert (old, loaded, loaded.digest) == (4, 2, new.digest)
        assert loaded.ledger_id == new.ledger_id == sidecar.json("versions")[0]["ledger_id"]
        assert loaded.ledger_id == sidecar.json("status")["sidecar"]["ledger_id"]
        with pytest.raises(unstick.DeadlineError, match="a version above 2"):
            subscriber.load_into(target(), newer_than=loaded, timeout=0)


def test_no_call_takes_a_lost_version_for_the_new_one_of_its_number(sidecar, lose_versions):
    (old,) = commit(sidecar, 2)
    lose_versions()
    (new,) = commit(sidecar, 12)
    assert old.number == new.number
    foreign = "that version 2 is not run 'default'"
    with (
        unstick.Subscriber(sidecar.address) as subscriber,
        unstick.Client(sidecar.address) as client,
    ):
        for load in (subscriber.load_into, subscriber.load_part):
            with pytest.raises(unstick.NotFoundError, match=foreign):
                load(target(), version=old)
            assert load(target(), version=new).step == load(target(), version=2).step == 12
        with pytest.raises(unstick.RefusedError, match=foreign):
            client.wait_for_engines(old)
        assert next(client.watch(after=old, timeout=10)).step == 12

        (third,) = commit(sidecar, 13)
        assert next(client.watch(after=new, timeout=10)) == third
        tokens = [[-1.0], [-1.0, -2.0]]
        with pytest.raises(unstick.NotFoundError, match=foreign):
            client.report_mismatch(tokens, tokens, trainer_version=old, rollout_version=2)
        client.report_mismatch(tokens, tokens, trainer_version=third, rollout_version=[old, new])
        figures = client.stats()
        assert (figures["mismatch/lag_unknown/tokens"], figures["mismatch/lag_1/tokens"]) == (1, 2)


def test_a_rank_that_reports_a_lost_version_holds_none(sidecar, lose_versions):
    commit(sidecar, 2)
    with unstick.Subscriber(sidecar.address, name="rank") as subscriber:
        subscriber.load_part(target(), version=2)
        subscriber.report(version=2, read_back=1)
        sidecar.restart()
        subscriber.report(version=2, read_back=1)
        assert sidecar.subscriber("rank")["held"] == 2

        lose_versions()
        commit(sidecar, 12)
        subscriber.report(version=2, read_back=1)
        row = sidecar.subscriber("rank")
        assert (row["held"], row["verification"]) == (None, "unverified")
