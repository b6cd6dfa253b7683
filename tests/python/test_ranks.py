"""Many publishers: shards, replicas, missing ranks, and launches that replace each other."""

import signal
import threading
import time

import numpy as np
import pytest

import unstick
from support import contract, wire
from support.sidecar import eventually
from support.weights import chunk, fetch, masters, publish, publish_together, same
from unstick import Publisher, Shard, _native

W = masters(18, 301)


def rows(rank, world_size, values=W):
    return {"w": chunk(values, rank, world_size)}


def launch(start, sidecar, world_size, ranks=None, **options):
    return [
        start(Publisher, sidecar.address, rank=rank, world_size=world_size, **options)
        for rank in ranks or range(world_size)
    ]


def step(ranks, number, values=W):
    for rank, process in enumerate(ranks):
        process.begin("publish", rows(rank, len(ranks), values), number)
    return [process.result() for process in ranks]


def serves(sidecar, tick, values=W):
    return same(fetch(sidecar)["w"], contract.stochastic(values, "w", tick=tick))


def flat(values, *cuts):
    return [
        Shard(values.ravel()[start:end], values.shape, start=start)
        for start, end in zip((0, *cuts), (*cuts, values.size), strict=True)
    ]


SEVEN, TWO, EXPERTS = masters(7, 131), masters(2, 999), masters(4, 9, 33)
SHARDINGS = {
    "7 rows over 3": (SEVEN, [chunk(SEVEN, r, 3) for r in range(3)]),
    "18 rows over 8": (W, [chunk(W, r, 8) for r in range(8)]),
    "2 rows over 8": (TWO, [chunk(TWO, r, 8) for r in range(8)]),
    "2 x 2 replicate and shard": (SEVEN, [chunk(SEVEN, r % 2, 2) for r in range(4)]),
    "columns": (W, [chunk(W, r, 3, axis=1) for r in range(3)]),
    "inside experts": (EXPERTS, [chunk(EXPERTS, r, 2, axis=1) for r in range(2)]),
    "flat ranges": (W, flat(W, 5, 1001)),
    "several on one rank": (W, [flat(W, 5, 1001)[::2], flat(W, 5, 1001)[1]]),
    "a box beside a range": (W, [chunk(W, 0, 2), flat(W, 9 * 301)[1], chunk(W, 1, 2)]),
    "whole replicas": (W, [W, W, W]),
}


@pytest.mark.parametrize("sharding", SHARDINGS)
def test_any_sharding_gives_the_one_rank_bits_and_counts(sidecar, transport, sharding):
    values, shards = SHARDINGS[sharding]
    publish(sidecar, {"w": values}, 1)
    versions = publish_together(sidecar, [{"w": s} for s in shards], 2, transport=transport)
    assert versions == [2] * len(shards)
    assert serves(sidecar, 2, values)
    changed = contract.stochastic(values, "w", tick=1) != contract.stochastic(values, "w", tick=2)
    assert versions[0].counts.changed == changed.sum()


def test_pipeline_stages_each_bring_their_own_tensors(sidecar):
    assert publish_together(sidecar, [{"w": W}, {}, {"x": TWO, "w": []}]) == [1, 1, 1]
    assert fetch(sidecar).keys() == {"w", "x"}


def with_nan(values):
    values = values.copy()
    values[17, 300] = np.nan
    return values


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (
            Shard(W[10:], W.shape, offset=(10, 0)),
            "tensor 'w': the shards leave a gap of 301 elements in its shape [18, 301], "
            "starting at [9, 0]",
        ),
        (
            Shard(W[8:], W.shape, offset=(8, 0)),
            "tensor 'w': shards of rank 0 and rank 1 overlap in part, at element [8, 0]",
        ),
        ([chunk(W, 1, 2), chunk(W + 1, 0, 2)], "replicas disagree: rank 0 and rank 1"),
        (chunk(with_nan(W), 1, 2), "index 5417, element [17, 300], on rank 1"),
        (Shard(W[9:], (19, 301), offset=(9, 0)), "is float32 [19, 301] on rank 1"),
        (Shard(W[9:], W.shape, offset=(10, 0)), "a box of [9, 301] at [10, 0] does not fit"),
        ("text", "tensor 'w' is a str"),
    ],
)
def test_every_rank_gets_the_reason_and_nothing_changes(sidecar, second, cause):
    publish(sidecar, {"w": W}, 1)
    for outcome in publish_together(sidecar, [rows(0, 2), {"w": second}], 2):
        assert isinstance(outcome, unstick.RefusedError)
        assert cause in str(outcome)
    assert serves(sidecar, 1)


def test_ranks_must_agree_on_step_and_settings(threaded, sidecar):
    ranks = launch(threaded, sidecar, 2)
    for rank, process in enumerate(ranks):
        process.begin("publish", rows(rank, 2), 5 + rank)
    for process in ranks:
        with pytest.raises(unstick.RefusedError, match="rank 0 has 5, rank 1 has 6"):
            process.result()
    assert step(ranks, 6) == [1, 1]
    ranks = launch(threaded, sidecar, 2, [0], seed=0) + launch(threaded, sidecar, 2, [1], seed=1)
    with pytest.raises(unstick.RefusedError, match="disagree on seed: rank 0 has 0, rank 1 has 1"):
        step(ranks, 7)


def test_a_late_rank_is_waited_for(threaded, sidecar):
    ranks = launch(threaded, sidecar, 4)
    for rank in range(3):
        ranks[rank].begin("publish", rows(rank, 4), 1)
    sidecar.wait_for_step(waiting_for=[3])
    assert "step 1 waits for rank 3" in sidecar.cli("status")
    time.sleep(5)  # Past the grace that clients give a sidecar, which must not end this wait.
    ranks[3].begin("publish", rows(3, 4), 1)
    assert [process.result() for process in ranks] == [1] * 4
    assert serves(sidecar, 1)


class HastyAtFirst(Publisher):
    """Its timeout is for its first step only, since it must not run out in the others."""

    def publish(self, tensors, step):
        try:
            return super().publish(tensors, step)
        finally:
            self._timeout = self._patience = 120


def test_a_missing_rank_is_named_and_can_catch_up(threaded, sidecar):
    ranks = [threaded(HastyAtFirst, sidecar.address, rank=0, world_size=4, timeout=2)]
    ranks += launch(threaded, sidecar, 4, [1, 2])
    for rank in (1, 2):
        ranks[rank].begin("publish", rows(rank, 4), 1)
    sidecar.wait_for_step(waiting_for=[0, 3])
    ranks[0].begin("publish", rows(0, 4), 1)
    for process in ranks:
        with pytest.raises(unstick.DeadlineError, match=r"2 s for rank 3 \(never joined\)"):
            process.result()

    (late,) = launch(threaded, sidecar, 4, [3])
    late.begin("publish", rows(3, 4), 1)
    for rank, process in enumerate(ranks):
        process.begin("publish", rows(rank, 4), 2)
    with pytest.raises(unstick.DeadlineError, match="rank 3 came too late"):
        late.result()
    late.begin("publish", rows(3, 4), 2)
    assert [process.result() for process in [*ranks, late]] == [1] * 4


def test_a_rank_that_stalls_midway_is_named_and_cannot_touch_later_versions(threaded, sidecar):
    (first,) = launch(threaded, sidecar, 2, [0], timeout=2)
    w = masters(200)
    with wire.publisher(sidecar, rank=1, world_size=2) as stalled:
        half = wire.layout("float32", 200, range={"start": 100, "count": 100})
        stalled.send(begin={"step": 1, "layout": half, "timeout_seconds": 30})
        sidecar.wait_for_step(waiting_for=[0])  # Or the timeout could end before the step begins.
        first.begin("publish", {"w": chunk(w, 0, 2)}, 1)
        plan = stalled.receive().ready.plan
        with pytest.raises(unstick.DeadlineError, match="2 s for rank 1 of 2 ranks"):
            first.result()
        publish(sidecar, {"w": w}, 2)
        stalled.ask(chunk={"data": b"\x3f" * plan.size})
        assert "step 1 was refused" in stalled.ask(finish={}).failure.message
    assert serves(sidecar, 2, w)


def test_a_trainer_killed_midway_can_be_launched_again(spawn, serve):
    sidecar = serve("--chunk-size", "64")  # So that the step lasts for seconds.
    values = masters(1000, 1000)
    with Publisher(sidecar.address) as first:
        first.publish({"w": values[:4, :4]}, 1)
    old = launch(spawn, sidecar, 2, afresh=True)
    for rank, process in enumerate(old):
        process.begin("publish", rows(rank, 2, values), 2)
    sidecar.wait_for_step(waiting_for=[0, 1])
    old[1].kill()
    with pytest.raises(unstick.RefusedError, match="rank 1 disconnected midway"):
        old[0].result()
    assert serves(sidecar, 1, values[:4, :4])
    assert step(launch(spawn, sidecar, 2), 2, values[:4, :4]) == [2, 2]
    assert serves(sidecar, 2, values[:4, :4])


def test_a_rank_of_the_dead_launch_is_shut_out_even_after_a_restart(spawn, sidecar):
    old = launch(spawn, sidecar, 2)
    step(old, 1)
    old[0].kill()
    zombie = old[1].begin("publish", rows(1, 2, W + 1), 2)
    sidecar.wait_for_step(waiting_for=[0])
    new = launch(spawn, sidecar, 2)
    assert [version.epoch for version in step(new, 2)] == [2, 2]
    with pytest.raises(unstick.ShutOutError, match="newer launch"):
        zombie.result()
    assert serves(sidecar, 2)

    sidecar.restart()
    with pytest.raises(unstick.ShutOutError, match="epoch 2"):
        zombie.begin("publish", rows(1, 2, W + 1), 3).result()
    assert [(version, version.epoch) for version in step(new, 3)] == [(3, 2)] * 2


def test_launch_names_keep_apart_ranks_that_never_met_their_own(threaded, sidecar):
    (zombie,) = launch(threaded, sidecar, 2, [1], launch="first")
    zombie.begin("publish", rows(1, 2, W + 1), 1)
    sidecar.wait_for_step(waiting_for=[0])
    assert step(launch(threaded, sidecar, 2, launch="second"), 1) == [1, 1]
    with pytest.raises(unstick.ShutOutError):
        zombie.result()
    assert serves(sidecar, 1)


def test_resuming_an_earlier_step_on_another_world_size(threaded, sidecar):
    first = launch(threaded, sidecar, 2)
    saved = step(first, 5)[0]
    step(first, 6, W + 1)
    resumed = step(launch(threaded, sidecar, 3), 5)[0]
    assert (resumed, resumed.step, resumed.digest) == (3, 5, saved.digest)
    assert serves(sidecar, 5)


def test_ctrl_c_in_a_waiting_rank_frees_its_place(spawn, sidecar):
    (waiting,) = launch(spawn, sidecar, 2, [0])
    waiting.begin("publish", rows(0, 2), 1)
    sidecar.wait_for_step(waiting_for=[1])
    waiting.process.send_signal(signal.SIGINT)
    assert waiting.process.wait(30) != 0
    eventually(lambda: sidecar.json("status")["runs"] == [])


def test_a_launch_with_bad_values_does_not_shut_out_the_trainer(sidecar):
    with Publisher(sidecar.address) as trainer:
        trainer.publish({"w": W}, 1)
        with pytest.raises(unstick.RefusedError, match="NaN"):
            publish(sidecar, {"w": with_nan(W)}, 2)
        sidecar.restart()
        assert trainer.publish({"w": W}, 2).epoch == 1


@pytest.mark.parametrize("commits", [False, True])
def test_a_newer_launch_interrupts_a_step_which_goes_ahead_unless_it_commits(
    threaded, sidecar, monkeypatch, commits
):
    midway, interrupted, gather = threading.Event(), threading.Event(), _native.gather

    def gather_and_pause(shards, entries, offset, slot):
        gather(shards, entries, offset, slot)
        if offset > 0:
            midway.set()
            interrupted.wait(120)

    monkeypatch.setattr(_native, "gather", gather_and_pause)
    (trainer,) = launch(threaded, sidecar, 1)
    with wire.publisher(sidecar) as newer:
        trainer.begin("publish", {"w": W}, 1)
        assert midway.wait(120)
        newer.ask(begin={"layout": wire.layout("float32", 1)})
        interrupted.set()
        sidecar.wait_for_step(waiting_for=[])
        newer.ask(chunk={"data": np.float32(1 if commits else np.nan).tobytes()})
        assert newer.ask(finish={}).HasField("committed") == commits
    if commits:
        with pytest.raises(unstick.ShutOutError):
            trainer.result()
    else:
        assert trainer.result() == 1
        assert serves(sidecar, 1)


def test_a_launch_that_never_published_stays_shut_out_after_a_restart(sidecar):
    with Publisher(sidecar.address) as old:
        publish(sidecar, {"w": W}, 5)
        sidecar.restart()
        with pytest.raises(unstick.ShutOutError):
            old.publish({"w": W + 1}, 0)


def test_a_survivor_of_a_restart_is_not_paired_with_a_new_rank(spawn, sidecar):
    old = launch(spawn, sidecar, 2)
    old[0].kill()
    sidecar.restart()
    old[1].begin("publish", rows(1, 2, W + 1), 1)
    sidecar.wait_for_step(waiting_for=[0])
    assert step(launch(spawn, sidecar, 2), 1) == [1, 1]
    assert serves(sidecar, 1)


@pytest.mark.parametrize("joined", [1, 2])
def test_ranks_find_each_other_after_a_restart_before_their_first_step(threaded, sidecar, joined):
    ranks = launch(threaded, sidecar, 2, range(joined))
    sidecar.restart()
    if joined == 1:
        ranks += launch(threaded, sidecar, 2, [1])
    assert step(ranks, 1) == [1, 1]


@pytest.mark.parametrize("restart", [False, True])
def test_ranks_follow_one_that_lost_the_answer_to_its_join(threaded, sidecar, restart):
    (first,) = launch(threaded, sidecar, 2, [0], timeout=2)
    # To the coordinator this is the same: the rank joins, goes, and comes back with no epoch.
    Publisher(sidecar.address, rank=1, world_size=2).close()
    if restart:
        sidecar.restart()
    (second,) = launch(threaded, sidecar, 2, [1])
    second.begin("publish", rows(1, 2), 1)
    sidecar.wait_for_step(waiting_for=[0])
    assert first.begin("publish", rows(0, 2), 1).result() == second.result() == 1
    assert serves(sidecar, 1)


def test_a_rank_whose_launch_has_begun_a_step_follows_nobody(threaded, sidecar):
    with Publisher(sidecar.address, rank=0, world_size=2, timeout=0.2) as survivor:
        dead = Publisher(sidecar.address, rank=1, world_size=2, timeout=0.2)
        with dead, pytest.raises(unstick.DeadlineError):
            dead.publish(rows(1, 2), 1)
        (newcomer,) = launch(threaded, sidecar, 2, [1])
        newcomer.begin("publish", rows(1, 2, W + 1), 1)
        sidecar.wait_for_step(waiting_for=[0])
        with pytest.raises(unstick.DeadlineError, match=r"rank 1 \(disconnected\)"):
            survivor.publish(rows(0, 2), 1)


def test_ranks_that_a_fault_left_a_step_apart_come_together_again(threaded, sidecar):
    ranks = launch(threaded, sidecar, 2)
    step(ranks, 1)
    sidecar.restart()
    ranks[0].begin("publish", rows(0, 2), 3)
    with pytest.raises(unstick.DeadlineError, match="too late for step 2: others are at step 3"):
        ranks[1].begin("publish", rows(1, 2), 2).result()
    assert ranks[1].begin("publish", rows(1, 2), 3).result() == ranks[0].result() == 2
