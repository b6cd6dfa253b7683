"""Sidecars, links and coordinators that are killed, stopped or cut off."""

import contextlib
import os
import signal

import pytest

import unstick
from support import ranks
from support.cluster import MODEL_BYTES, call, together
from support.sidecar import eventually, freeze, is_running

FAULTS = pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stopped"])


class Job:
    """Two trainer ranks and two engines that hold version 1."""

    def __init__(self, cluster, how, cuts=None):
        """`how` is the fault to come. A kill is noticed at once, so it needs no short timeout."""
        timeout = "2" if how == signal.SIGSTOP else "60"
        self.cluster, self.head = cluster, cluster.start_coordinator("--peer-timeout", timeout)
        for name in ("t0", "t1", "e0", "e1"):
            cluster.add(name)
        self.trainers = cluster.trainers("t0", "t1", cuts=cuts)
        self.e0, self.e1 = cluster.engine("e0", ranks.columns(0, 2)), cluster.engine("e1")
        together(self.trainers, "publish", 1)
        together([self.e0, self.e1], "load")

    def stall_broadcast_at(self, name):
        """Stops that sidecar's links, so that version 2 cannot get to the engines."""
        links = self.cluster.sidecars[name].children()
        for link in links:
            freeze(link)
        together(self.trainers, "publish", 2)
        for engine, own in ((self.e1, "e1"), (self.e0, "e0")):
            engine.begin("load")
            eventually(lambda: self.head.subscriber(own)["loading"] == 2)  # noqa: B023
        return links

    def strike(self, name, how):
        links = self.stall_broadcast_at(name)
        self.cluster.sidecars[name].process.send_signal(how)
        for link in links if how == signal.SIGKILL else ():
            with contextlib.suppress(ProcessLookupError):  # It may have ended with its sidecar.
                os.kill(link, signal.SIGKILL)

    def bring_back(self, name, how):
        sidecar = self.cluster.sidecars[name]
        sidecar.restart() if how == signal.SIGKILL else sidecar.process.send_signal(signal.SIGCONT)
        eventually(lambda: self.head.member(name)["lost"] is None)
        assert len(self.head.json("status")["members"]) == 4

    def assert_named(self, name, how):
        why = "it disconnected" if how == signal.SIGKILL else "no heartbeat for 2 s"
        assert eventually(lambda: self.head.member(name)["lost"]) == why
        (row,) = [r for r in self.head.cli("status").splitlines() if r.startswith(f"  {name} ")][:1]
        assert row.endswith(f"lost: {why}")

    def assert_right(self, step, *engines):
        expected = self.cluster.rounded(step)
        assert together(engines, "differences", expected) == [[]] * len(engines)


@FAULTS
def test_losing_a_receiver_costs_the_others_one_deadline_and_it_catches_up(cluster, how):
    job = Job(cluster, how)
    generation = job.head.json("status")["generation"]  # On GPUs, each join may have made one.
    job.strike("e1", how)
    assert job.e0.result() == 2
    job.assert_named("e1", how)
    job.assert_right(2, job.e0)
    assert eventually(lambda: job.head.subscriber("e1")["error"])
    assert job.head.subscriber("e1")["held"] is None
    # One more generation may have begun to form with it, but none waited for it again.
    assert job.head.json("status")["generation"] <= generation + 2
    assert "to form" not in job.head.json("status")["last_link_failure"]
    assert together(job.trainers, "publish", 3) == [3, 3]
    assert call(job.e0, "load") == 3

    if how == signal.SIGKILL:
        with pytest.raises(unstick.UnavailableError, match="no sidecar answered"):
            job.e1.result()
    job.bring_back("e1", how)
    assert (call(job.e1, "load") if how == signal.SIGKILL else job.e1.result()) == 3
    job.assert_right(3, job.e0, job.e1)


@FAULTS
def test_losing_a_holder_fails_the_loads_by_name_until_its_shards_are_back(cluster, how):
    job = Job(cluster, how)
    job.strike("t1", how)
    for engine in (job.e0, job.e1):
        with pytest.raises(unstick.NotFoundError, match="sidecar 't1' held some and is lost"):
            engine.result()
    job.assert_named("t1", how)
    assert not job.head.run_status()["current"]["weights_held"]

    job.bring_back("t1", how)
    if how == signal.SIGKILL:
        assert together(job.trainers, "publish", 2) == [2, 2]
    assert together([job.e0, job.e1], "load") == [2, 2]
    job.assert_right(2, job.e0, job.e1)
    assert together(job.trainers, "publish", 3) == [3, 3]


def test_a_replica_stands_in_for_a_lost_holder(cluster):
    job = Job(cluster, signal.SIGKILL, cuts=[ranks.whole, ranks.whole])
    job.strike("t0", signal.SIGKILL)
    assert [job.e0.result(), job.e1.result()] == [2, 2]
    job.assert_right(2, job.e0, job.e1)
    cluster.sidecars["t0"].process.wait()


def test_a_stored_copy_outlasts_its_holders(cluster):
    job = Job(cluster, signal.SIGKILL)
    # A load may end before the coordinator has heard of the copy that it read.
    eventually(lambda: job.head.member("e1")["bytes_received"] >= MODEL_BYTES)
    cluster.sidecars["t0"].stop(signal.SIGKILL)
    job.assert_named("t0", signal.SIGKILL)
    twin = cluster.engine("e1", name="twin")
    assert call(job.e1, "load", timeout=0) == 1
    with pytest.raises(unstick.NotFoundError, match="sidecar 't0' held some and is lost"):
        call(twin, "load", timeout=0)


@FAULTS
def test_a_link_that_dies_or_hangs_is_replaced_and_no_load_fails(cluster, how):
    job = Job(cluster, how)
    links = job.stall_broadcast_at("t0")
    for link in links:
        os.kill(link, how)
    assert [job.e0.result(), job.e1.result()] == [2, 2]
    job.assert_right(2, job.e0, job.e1)
    assert not all(map(is_running, links))
    status = job.head.json("status")
    assert [member["lost"] for member in status["members"]] == [None] * 4
    assert "sidecar '" in status["last_link_failure"]


def test_a_replica_stands_in_for_a_holder_whose_link_cannot_start(cluster):
    cluster.add("t0"), cluster.add("e")
    cluster.add("t1", env={"GLOO_SOCKET_IFNAME": "missing0"}, gpu=0)  # NCCL refuses the twin.
    trainers = cluster.trainers("t0", "t1", cuts=[ranks.whole] * 2)
    engine = cluster.engine("e")
    for step in (1, 2):
        assert together(trainers, "publish", step)[0] == call(engine, "load")
        assert call(engine, "differences", cluster.rounded(step)) == []
    assert "the link of sidecar" in cluster.head.json("status")["last_link_failure"]


def test_a_lease_that_runs_out_names_the_bystander_that_held_it_up(cluster):
    cluster.add("t")
    call(cluster.trainers("t")[0], "publish", 1)
    freeze(cluster.add("bystander").process.pid)
    cluster.add("e")  # Only now, since GPUs form their links unasked, soon after a join.
    engine = cluster.engine("e", lease=4, timeout=0)
    with pytest.raises(unstick.DeadlineError, match="waiting for the links of 'bystander' to form"):
        call(engine, "load")


def test_a_link_does_not_outlive_its_sidecar(cluster):
    a, b = cluster.add("a"), cluster.add("b")
    assert call(cluster.trainers("a")[0], "publish", 1) == call(cluster.engine("b"), "load")
    links = a.children() + b.children()
    a.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, links)))


def test_a_step_names_the_sidecar_that_it_waited_for(cluster):
    cluster.add("a"), cluster.add("b")
    first, _ = cluster.trainers("a", "b", timeout=0.5)
    with pytest.raises(unstick.DeadlineError, match="rank 1 on sidecar 'b'"):
        call(first, "publish", 1)


def test_members_outlast_their_coordinator(cluster):
    job = Job(cluster, signal.SIGKILL)
    together(job.trainers, "publish", 2)
    job.head.stop(signal.SIGKILL)
    with pytest.raises(unstick.UnavailableError, match="the coordinator at unix:"):
        call(job.e0, "load")
    assert "the coordinator at unix:" in cluster.sidecars["t0"].fails("status")

    job.head.start()
    eventually(lambda: len(job.head.json("status")["members"]) == 4)
    with pytest.raises(unstick.NotFoundError, match="the coordinator has restarted"):
        call(job.e0, "load", timeout=0)
    assert together(job.trainers, "publish", 2) == together([job.e0, job.e1], "load") == [2, 2]
    job.assert_right(2, job.e0, job.e1)


def test_a_coordinator_that_was_only_stopped_has_lost_no_weights(cluster):
    job = Job(cluster, signal.SIGSTOP)
    together(job.trainers, "publish", 2)
    freeze(job.head.process.pid)
    with pytest.raises(unstick.UnavailableError, match="has been silent for 2 s"):
        call(job.e0, "load")
    job.head.process.send_signal(signal.SIGCONT)
    assert together([job.e0, job.e1], "load") == [2, 2]
    job.assert_right(2, job.e0, job.e1)


def test_a_host_that_is_unplugged_is_named_and_comes_back(network, cluster):
    cluster.network = network
    job = Job(cluster, signal.SIGSTOP)
    network.plug(cluster.sidecars["e1"].ip, connected=False)
    together(job.trainers, "publish", 2)
    assert call(job.e0, "load") == 2
    job.assert_named("e1", signal.SIGSTOP)
    network.plug(cluster.sidecars["e1"].ip, connected=True)
    eventually(lambda: job.head.member("e1")["lost"] is None)
    assert call(job.e1, "load") == 2
    job.assert_right(2, job.e0, job.e1)
