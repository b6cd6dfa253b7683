"""Training outlives its sidecars, and a refusal reaches every rank."""

import contextlib
import os
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from unittest import mock

import pytest
import torch

import unstick
from support import toy, training
from support.job import run_job
from support.sidecar import eventually, freeze

# A trainer that connects again is no second job.
pytestmark = pytest.mark.filterwarnings("error::unstick.UnstickWarning")


def patient_reconnects():
    """For a sidecar that is back, which a busy machine may hold up for longer than an attempt."""
    return mock.patch("unstick.trainer.channel._RECONNECT_SECONDS", 30)


def ask(folder, what):
    """Has the test's own process do something, as only it can restart the sidecar."""

    def request():
        (folder / what).touch()
        eventually(lambda: not (folder / what).exists())

    training.on_first_rank(request)


def run_with_requests(folder, actions, *job):
    with ThreadPoolExecutor() as pool:
        results = pool.submit(run_job, *job)
        while wait([results], 0.02).not_done:
            for name, action in actions.items():
                if (folder / name).exists():
                    action()
                    (folder / name).unlink()
        return results.result()


def six_steps(addresses, run, events, folder, options):
    model = toy.fsdp2(toy.Toy())
    optimizer = training.adam(model)
    address = addresses[training.rank() % len(addresses)]
    with (
        warnings.catch_warnings(record=True) as caught,
        unstick.attach(model, optimizer, address=address, run=run, **options) as bridge,
        contextlib.ExitStack() as back,
    ):
        warnings.simplefilter("always")
        for step in range(6):
            if step in events:
                assert bridge.version is not None
                ask(folder, events[step])
                if events[step] == "start":
                    back.enter_context(patient_reconnects())
            training.train(model, optimizer, step)
        training.assert_computes_with(model, training.rounded(training.gathered(model), 6))
        said = [str(one.message) for one in caught if one.category is unstick.UnstickWarning]
        return bridge.version.step, bridge.version.digest, said


@pytest.mark.parametrize("options", [{}, {"overlap": True}])
def test_training_goes_on_with_the_same_bits_while_the_sidecar_is_dead(sidecar, tmp_path, options):
    calm = run_job(2, six_steps, [sidecar.address], "calm", {}, tmp_path, {})
    actions = {"kill": lambda: sidecar.stop(signal.SIGKILL), "start": sidecar.start}
    job = (2, six_steps, [sidecar.address], "rough", {2: "kill", 4: "start"}, tmp_path, options)
    for step, digest, said in run_with_requests(tmp_path, actions, *job):
        assert (step, digest) == calm[0][:2]
        (warning,) = said
        assert "step 3 was not published" in warning
    assert training.published_steps(sidecar.address, "rough") == [0, 1, 2, 5, 6]


def test_the_death_of_one_ranks_sidecar_is_an_outage_for_all(sidecar, serve, tmp_path):
    member = serve("--join", sidecar.address)
    addresses = [sidecar.address, member.address]
    calm = run_job(2, six_steps, addresses, "calm", {}, tmp_path, {})
    actions = {"kill": lambda: member.stop(signal.SIGKILL), "start": member.start}
    job = (2, six_steps, addresses, "rough", {2: "kill", 4: "start"}, tmp_path, {"timeout": 3600})
    for step, digest, said in run_with_requests(tmp_path, actions, *job):
        assert (step, digest) == calm[0][:2]
        assert "step 3 was not published" in said[0]
    assert training.published_steps(sidecar.address, "rough") == [0, 1, 2, 5, 6]


def test_a_frozen_sidecar_is_an_outage_too(sidecar, tmp_path):
    actions = {
        "freeze": lambda: freeze(sidecar.process.pid),
        "thaw": lambda: os.kill(sidecar.process.pid, signal.SIGCONT),
    }
    job = (1, six_steps, [sidecar.address], "a", {2: "freeze", 3: "thaw"}, tmp_path, {"timeout": 1})
    ((step, _, said),) = run_with_requests(tmp_path, actions, *job)
    assert step == 6
    assert "step 3 was not published" in said[0]


def one_rank_drops_out(address):
    model = toy.fsdp2(toy.Toy())
    optimizer = training.adam(model)
    # Longer than the test may take, so it fails if any rank waits for it.
    with unstick.attach(model, optimizer, address=address, timeout=3600) as bridge:
        training.train(model, optimizer)
        faults = []

        def lose_the_connection(*_):
            patch.stop()
            faults.append("once")
            raise unstick.UnavailableError("lost")

        patch = mock.patch.object(unstick.Publisher, "publish", lose_the_connection)
        if training.rank() == 1:
            patch.start()
        with patient_reconnects():
            training.train(model, optimizer)
        assert len(faults) == training.rank()
        assert bridge.version.step == 2


def test_one_ranks_lost_connection_costs_no_timeout_and_no_version(sidecar):
    run_job(2, one_rank_drops_out, sidecar.address)


def a_nan_on_one_rank(address, overlap):
    model = toy.fsdp2(toy.Toy())
    optimizer = training.adam(model)
    bridge = unstick.attach(model, optimizer, address=address, overlap=overlap)
    training.train(model, optimizer)
    good = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model(toy.batch()).backward()
    if training.rank() == 1:
        model.blocks[1].up.weight.grad.to_local()[0, 0] = torch.nan

    def step():
        optimizer.step()
        if overlap:
            model(toy.batch())

    with pytest.raises(unstick.RefusedError, match=r"step 2 was refused.*blocks.1.up.weight"):
        step()
    assert training.published_steps(address) == [0, 1]
    model.load_state_dict(good)
    expected = training.rounded(training.gathered(model), 2)
    training.assert_computes_with(model, expected)
    assert bridge.wait_for_engines(0) == 3
    training.assert_same(training.served(address), expected)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_refused_version_raises_on_every_rank(sidecar, overlap):
    run_job(3, a_nan_on_one_rank, sidecar.address, overlap)


@pytest.fixture
def start(sidecar):
    with contextlib.ExitStack() as stack:

        def attach(**options):
            model = toy.Toy()
            optimizer = training.adam(model)
            bridge = unstick.attach(model, optimizer, address=sidecar.address, **options)
            return stack.enter_context(bridge), lambda: training.train(model, optimizer)

        yield attach


def test_waiting_for_engines_publishes_again_to_a_restarted_sidecar(start, sidecar):
    bridge, train = start()
    train()
    before = bridge.version, training.served(sidecar.address)
    sidecar.restart()
    assert bridge.wait_for_engines(0) == before[0]
    training.assert_same(training.served(sidecar.address), before[1])


def test_a_missed_version_is_made_up_at_the_next_step(start, sidecar):
    bridge, train = start(publish_every=100)
    train()
    sidecar.stop(signal.SIGKILL)
    with pytest.warns(unstick.UnstickWarning, match="step 1 was not published"):
        assert bridge.publish() is None
    with pytest.raises(unstick.DeadlineError, match="the sidecars at unix:"):
        bridge.wait_for_engines(0, timeout=0)
    sidecar.start()
    with patient_reconnects():
        train()
    train()
    assert training.published_steps(sidecar.address) == [0, 2]


def test_a_failed_load_leaves_no_mix_in_the_forward_pass(sidecar):
    model = toy.Toy()
    optimizer = training.adam(model)

    def scribble(self, tensors, **_):
        tensors["blocks.0.experts"][0].data.zero_()
        raise unstick.UnavailableError("lost")

    with unstick.attach(model, optimizer, address=sidecar.address) as bridge:
        with (
            mock.patch.object(unstick.Subscriber, "load_into", scribble),
            pytest.warns(unstick.UnstickWarning, match="not loaded from the sidecar: lost"),
        ):
            assert bridge.publish() == 1
        training.assert_computes_with(model, training.served(sidecar.address))


def test_a_replaced_trainer_does_not_take_the_run_back_after_an_outage(start, sidecar):
    old, train_old = start()
    train_old()
    assert old.version == 2
    sidecar.stop(signal.SIGKILL)
    with pytest.warns(unstick.UnstickWarning):
        train_old()
    sidecar.start()
    new, _ = start()
    assert new.publish() == 3
    with patient_reconnects(), pytest.raises(unstick.ShutOutError):
        train_old()
    assert new.publish() == 3


def test_a_replaced_trainer_is_shut_out(start):
    old, train_old = start()
    train_old()
    assert old.version == 2  # This ends its load, which would fail once that version is replaced.
    with pytest.warns(unstick.UnstickWarning, match="another job is still publishing"):
        start()[0].publish()
    with pytest.raises(unstick.ShutOutError):
        old.wait_for_engines(0)
    for _ in range(2):
        with pytest.raises(unstick.ShutOutError):
            train_old()


def whole_tensors(address, folder):
    model = toy.fsdp2_over_tp(toy.Toy())
    optimizer = training.adam(model)
    bridge = unstick.attach(model, optimizer, address=address)
    training.train(model, optimizer)
    expected = training.rounded(training.gathered(model), 1)

    def start():
        return bridge.whole_tensors("feeder", torch.device("cpu"))

    def check(*found):
        assert [entry for entry, _ in found] == bridge.entries
        training.assert_same({n: t for entry, t in found for n in entry.names}, expected)

    unstick.trainer.whole_tensors.BUCKET_BYTES = 1000
    check(*start())
    stream = start()
    first = next(stream)
    ask(folder, "kill")
    with pytest.warns(unstick.UnstickWarning, match="the rest of its weights from the ranks"):
        check(first, *stream)
    with pytest.warns(unstick.UnstickWarning, match="step 1 was not published"):
        stream = start()
    check(*stream)


def test_whole_tensors_are_the_same_with_and_without_the_sidecar(sidecar, tmp_path):
    actions = {"kill": lambda: sidecar.stop(signal.SIGKILL)}
    run_with_requests(tmp_path, actions, 4, whole_tensors, sidecar.address, tmp_path)
