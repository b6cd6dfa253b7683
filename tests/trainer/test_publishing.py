"""Which steps become versions, and how the trainer waits for engines. One process is enough."""

import contextlib
import dataclasses
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import unstick
from support import toy, training
from support.scripted_engine import SHAPES, ScriptedEngine
from support.sidecar import eventually
from unstick.trainer.background import in_background


class Trainer:
    def __init__(self, sidecar, stack, optimizer=training.adam, **options):
        self.model = toy.Toy()
        self.optimizer = optimizer(self.model)
        self.bridge = stack.enter_context(
            unstick.attach(self.model, self.optimizer, address=sidecar.address, **options)
        )

    def train(self, steps=1):
        for _ in range(steps):
            training.train(self.model, self.optimizer)

    def assert_at(self, step, *flags):
        expected = training.rounded(training.gathered(self.model), step, *flags)
        training.assert_computes_with(self.model, expected)


@pytest.fixture
def trainer(sidecar):
    with contextlib.ExitStack() as stack:
        yield lambda **options: Trainer(sidecar, stack, **options)


@pytest.fixture
def engine(sidecar):
    """engine(name) connects one, and returns a function that makes it load."""
    with contextlib.ExitStack() as stack:

        def connect(name, **options):
            subscriber = stack.enter_context(
                unstick.Subscriber(sidecar.address, name=name, **options)
            )
            tensors = {"blocks.0.gain": torch.empty(1, dtype=torch.bfloat16)}
            return lambda **options: subscriber.load_into(tensors, **options)

        yield connect


def test_steps_between_versions_get_their_own_bits(trainer, sidecar):
    one = trainer(publish_every=3)
    for step in range(1, 8):
        one.train()
        one.assert_at(step)
    assert one.bridge.wait_for_engines(0).step == 6
    assert training.published_steps(sidecar.address) == [0, 3, 6]


def test_explicit_publishing(trainer, sidecar):
    one = trainer(publish_every=None)
    one.train(2)
    assert one.bridge.version is None
    assert one.bridge.publish() == one.bridge.publish() == 1
    one.assert_at(2)
    assert training.published_steps(sidecar.address) == [2]


def test_at_a_version_the_forward_weights_come_from_the_sidecar(trainer):
    one = trainer()
    with mock.patch("unstick.trainer.pieces.round_into", side_effect=AssertionError):
        one.train(2)
        one.assert_at(2)


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"mode": "held"}, ["--mode", "held"]),
        ({"mode": "nearest"}, ["--mode", "nearest"]),
        ({"redraw_every": 2, "seed": 4}, ["--redraw-every", 2, "--seed", 4]),
    ],
)
def test_modes(trainer, options, flags):
    one = trainer(publish_every=2, **options)
    for step in (1, 2, 3):
        one.train()
        one.assert_at(step, *flags)


def test_a_later_launch_inherits_what_is_kept_and_may_not_change_the_seed(trainer, sidecar):
    trainer(keep=["*.gain"], seed=3).bridge.publish()
    assert trainer().bridge.publish() == 1
    assert training.served(sidecar.address)["blocks.0.gain"].dtype == torch.float32
    with pytest.raises(unstick.RefusedError, match="seed"):
        trainer(seed=4).train()
    assert trainer(seed=4, afresh=True).bridge.publish().seed == 4


def test_two_optimizers_make_one_step(trainer, sidecar):
    def two(model):
        first, *rest = model.parameters()
        return [torch.optim.SGD([first], 0.1), torch.optim.SGD(rest, 0.1)]

    one = trainer(optimizer=two)
    one.model(toy.batch()).backward()
    for optimizer in one.optimizer:
        optimizer.step()
    assert training.published_steps(sidecar.address) == [0, 1]
    training.assert_same(
        training.served(sidecar.address), training.rounded(training.gathered(one.model), 1)
    )


def test_a_warm_up_step_at_rate_zero_counts(trainer, sidecar):
    trainer(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.0)).train()
    assert training.published_steps(sidecar.address) == [0, 1]


def test_the_caller_may_give_the_step(trainer):
    one = trainer(step=lambda: 41)
    assert one.bridge.publish().step == one.bridge.step == 41
    one.assert_at(41)


def test_float_inputs_and_frozen_parameters(sidecar):
    model = torch.nn.Linear(5, 3)
    model.bias.requires_grad_(False)
    with unstick.attach(model, torch.optim.SGD([model.weight], 0.1), address=sidecar.address):
        inputs = torch.randn(2, 5)
        outputs = model(inputs)
    served = training.served(sidecar.address)
    assert training.same(outputs, torch.nn.functional.linear(inputs.bfloat16(), **served))


@pytest.mark.parametrize(
    ("overlap", "owner", "method"),
    [(False, unstick.Subscriber, "load_into"), (True, unstick.Publisher, "publish")],
)
def test_a_step_returns_while_its_weights_are_on_their_way(trainer, overlap, owner, method):
    one = trainer(overlap=overlap)
    one.model(toy.batch()).backward()
    real, let_go = getattr(owner, method), threading.Event()

    def held_up(*args, **kwargs):
        assert let_go.wait(30)
        return real(*args, **kwargs)

    with mock.patch.object(owner, method, held_up):
        one.optimizer.step()
        threading.Timer(0.2, let_go.set).start()
        one.assert_at(1)
    assert let_go.is_set()


def test_with_overlap_a_load_waits_until_the_masters_have_been_read(trainer, sidecar):
    one = trainer(overlap=True)
    other = toy.Toy(seed=1).state_dict()
    one.model(toy.batch()).backward()
    real, let_go = unstick.Publisher.publish, threading.Event()
    with mock.patch.object(unstick.Publisher, "publish", lambda *a: let_go.wait(30) and real(*a)):
        one.optimizer.step()
        stepped = {"embed.weight": one.model.embed.weight.detach().clone()}
        threading.Timer(0.2, let_go.set).start()
        one.model.load_state_dict(other)
    expected = training.rounded(
        stepped | {"head.weight": stepped["embed.weight"].clone()}, 1, keep=()
    )
    assert training.same(training.served(sidecar.address)["head.weight"], expected["head.weight"])


def test_background_work_takes_the_callers_gpu():
    with (
        mock.patch.object(torch, "cuda") as cuda,
        mock.patch.object(torch._C, "_cuda_hasPrimaryContext", lambda gpu: gpu == 2),
    ):
        cuda.device_count.return_value, cuda.current_device.return_value = 4, 2
        assert in_background(lambda: "done").result() == "done"
    cuda.current_stream.assert_called_once_with(2)
    cuda.set_device.assert_called_once_with(2)


def test_waiting_for_engines_names_who_is_missing(trainer, engine):
    one = trainer()
    with pytest.raises(unstick.DeadlineError, match="1 of 1 engines to connect"):
        one.bridge.wait_for_engines(timeout=0.05)
    loads = [engine("pair", rank=0, world_size=2)]
    loads[0]()
    with pytest.raises(unstick.DeadlineError, match="1 of 1 engines to connect"):
        one.bridge.wait_for_engines(timeout=0.05)
    loads.append(engine("pair", rank=1, world_size=2))
    with pytest.raises(unstick.DeadlineError, match="pair rank 1, which holds no version"):
        one.bridge.wait_for_engines(timeout=0.05, ahead=5)
    loads[1]()
    assert one.bridge.wait_for_engines() == 1
    one.train()
    assert one.bridge.wait_for_engines(ahead=1) == 2
    with pytest.raises(unstick.DeadlineError, match="pair rank 0, which holds version 1"):
        one.bridge.wait_for_engines(timeout=0.05)


def test_the_trainer_runs_only_so_far_ahead(trainer, engine, sidecar):
    one, load = trainer(max_ahead=1), engine("slow")
    one.bridge.publish()
    load()
    thread = threading.Thread(target=one.train, args=[3])
    thread.start()
    with unstick.Client(sidecar.address) as client:
        eventually(lambda: "trainer_waiting" in [note.name for note in client.notes()])
    assert training.published_steps(sidecar.address) == [0, 1, 2]
    assert load() == 3
    thread.join()
    assert one.bridge.version == 4


def test_a_registered_engine_that_sleeps_wakes_and_dies(sidecar):
    model = torch.nn.ParameterDict({name: torch.randn(shape) for name, shape in SHAPES.items()})
    optimizer, server = torch.optim.SGD(model.parameters(), 0.1), ScriptedEngine(ranks=2)
    options = {"address": sidecar.address, "max_ahead": 0, "timeout": 2}
    with unstick.attach(model, optimizer, **options) as bridge:
        with contextlib.ExitStack() as alive, unstick.Client(sidecar.address) as client:
            alive.callback(server.stop)
            client.add_engine(server.url, name="gen")
            assert (bridge.wait_for_engines(timeout=60), server.label) == (1, "1")
            with pytest.raises(unstick.DeadlineError, match=r"for 1 of 2 engines to connect$"):
                bridge.wait_for_engines(2, timeout=0)

            server.asleep = server.paused = True
            client.wait_for_engines()
            optimizer.step()
            assert (bridge.wait_for_engines(timeout=60), server.label) == (2, "1")
            server.asleep = server.paused = False
            assert (bridge.wait_for_engines(timeout=60), server.label) == (2, "2")

        with pytest.warns(unstick.UnstickWarning, match=r"engine gen, which .*\(.+\)"):
            optimizer.step()
        optimizer.step()  # Another warning would be an error.
        with pytest.raises(unstick.DeadlineError, match=r"engine gen, which is unreachable \(.+"):
            bridge.wait_for_engines(timeout=0)


@contextlib.contextmanager
def registered(state_at):
    """Adds an engine to each status. `state_at` gives its fields from the current version."""
    real = unstick.Client.status

    def status(client):
        found = real(client)
        fields = {"name": "gen", "serving": None, "error": None, "last_fault": None}
        engine = SimpleNamespace(**fields | state_at(found.current))
        return dataclasses.replace(found, engines=(engine,))

    with mock.patch.object(unstick.Client, "status", status):
        yield


def test_the_trainer_runs_ahead_of_a_registered_engines_update(trainer):
    one = trainer(max_ahead=1, timeout=1)
    one.bridge.publish()
    with registered(lambda now: {"state": "serving" if now == 1 else "updating", "serving": 1}):
        one.train()
        with pytest.warns(unstick.UnstickWarning, match="engine gen, which is updating"):
            one.train()


def test_a_stalled_engine_costs_one_timeout(trainer, engine):
    one, load = trainer(max_ahead=0, timeout=1), engine("stalled")
    one.bridge.publish()
    load()
    with pytest.warns(unstick.UnstickWarning, match="stalled rank 0, which holds version 1"):
        one.train()
    one.train(3)  # Another warning would be an error.
    load()
    with pytest.warns(unstick.UnstickWarning, match="which holds version 5"):
        one.train()
