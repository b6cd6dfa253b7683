"""The file of tokens changes under a running server, with sessions open."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import unstick
from support.sidecar import eventually, run
from support.weights import BF16, fetch, masters, publish, same
from unstick import Credentials

W = {"w": masters(1000)}
OLD, NEW, OTHER = "o" * 32, "n" * 32, "x" * 32


class Head:
    """A server that knows OLD and OTHER, and a client's file that holds OLD."""

    def __init__(self, serve, folder):
        self.log = (folder / "log").read_text
        self.tokens, self.token = folder / "tokens", folder / "token"
        self.tokens.write_text(f"{OLD} admin\n{OTHER} admin")
        self.token.write_text(OLD)
        logged = ["sh", "-c", 'exec "$@" 2>"$0"', folder / "log"]
        self.server = serve("--tokens-file", self.tokens, prefix=logged)
        self.tcp = self.server.tcp
        self.from_file = Credentials(token_file=self.token)
        self._changes = 0

    def knows(self, token):
        env = os.environ | {"UNSTICK_TOKEN": token}
        return run("ping", "--address", self.tcp, env=env).returncode == 0

    def allow(self, *lines):
        """Returns once these, and OTHER, are in force."""
        self._changes += 1
        mark = f"{self._changes:032}"
        self.tokens.write_text("\n".join([*lines, f"{OTHER} admin", f"{mark} stats"]))
        eventually(lambda: self.knows(mark))

    def revoke(self, *left):
        """The same, once OLD's sessions have been ended too."""
        self.allow(*left)
        eventually(lambda: "that the tokens no longer allow" in self.log())

    def rotate(self):
        self.allow(f"{OLD} admin", f"{NEW} admin")
        # In one go, or a client could find the file empty.
        self.token.with_suffix(".new").write_text(NEW)
        self.token.with_suffix(".new").replace(self.token)
        self.revoke(f"{NEW} admin")


@pytest.fixture
def head(serve, tmp_path):
    return Head(serve, tmp_path)


def fetch_after(sidecar, step):
    publish(sidecar, W, step)
    return fetch(sidecar)["w"].view(BF16)


def test_a_mistake_leaves_the_earlier_tokens_in_force(head):
    head.tokens.write_text(f"admin {NEW}")
    eventually(lambda: "the earlier tokens stay in force" in head.log())
    assert head.knows(OLD)
    assert not head.knows(NEW)


def test_clients_and_members_go_on_with_the_new_token(head, serve):
    member = serve("--name", "m", "--join", head.tcp, "--token-file", head.token)
    first = fetch_after(member, step=1)
    with (
        unstick.Client(head.tcp, credentials=head.from_file) as client,
        unstick.Subscriber(head.tcp, credentials=head.from_file) as engine,
        unstick.Publisher(head.tcp, run="b", credentials=head.from_file) as trainer,
    ):
        assert trainer.publish(W, 1) == 1
        head.rotate()
        assert not head.knows(OLD)
        assert trainer.publish(W, 2) == 2
        eventually(lambda: client.status().current.weights_held)
        tensors = {"w": np.zeros_like(first)}
        assert engine.load_into(tensors) == 1
        assert same(tensors["w"], first)
        assert publish(member, W, 2) == 2


@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("")])
def test_a_spoilt_file_leaves_the_newest_token_in_use(head, serve, log, caplog, spoil):
    member = serve("--join", head.tcp, "--token-file", head.token)
    with unstick.Client(head.tcp, credentials=head.from_file) as client:
        head.rotate()
        eventually(lambda: run("status", "--address", member.address).returncode == 0)
        publish(member, W, 1)
        assert client.status().current.number == 1
        logged = len(log())
        spoil(head.token)
        for step in (2, 3):
            publish(member, W, step)
            assert client.status().current.number == step
            assert run("status", "--address", member.address).returncode == 0
    assert member.stop() == 0  # Its log is then whole.
    for text in (log()[logged:], caplog.text):
        (warning,) = re.findall("the earlier token stays in use: .*", text)
        assert str(head.token) in warning


@pytest.mark.parametrize(
    ("left", "cause"), [((), "the token is not known"), ((f"{OLD} stats",), "needs a token with")]
)
def test_open_sessions_end_with_their_right(head, left, cause):
    tensors = {"w": fetch_after(head.server, step=1)}
    with (
        unstick.Publisher(head.tcp, credentials=head.from_file) as trainer,
        unstick.Subscriber(head.tcp, name="old", credentials=head.from_file) as engine,
        unstick.Subscriber(head.tcp, name="other", credentials=Credentials(token=OTHER)) as other,
    ):
        assert trainer.publish(W, 2) == engine.load_into(tensors) == other.load_into(tensors)
        head.revoke(*left)
        eventually(lambda: not head.server.subscriber("old")["connected"])
        assert head.server.subscriber("other")["connected"]
        with pytest.raises(unstick.DeniedError, match=cause):
            engine.load_into(tensors)
        with pytest.raises(unstick.DeniedError, match=cause):
            trainer.publish(W, 3)


def test_a_member_whose_token_is_removed_exits_and_says_why(head, serve, log):
    member = serve("--join", head.tcp, "--token-file", head.token)
    head.allow()
    assert member.process.wait(60) == 1
    assert re.search("(?m)^unstick: .*the token is not known", log())


def test_training_outlives_its_token(head):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def step():
        model(torch.ones(1, 8)).sum().backward()
        optimizer.step()
        return bridge.forward_version

    options = {"address": head.tcp, "credentials": head.from_file, "max_ahead": 1}
    with unstick.attach(model, optimizer, **options) as bridge:
        before = step()
        head.revoke()
        with pytest.warns(unstick.UnstickWarning, match="not published: .*token is not known"):
            assert step() is None
        head.allow(f"{NEW} admin")
        head.token.write_text(NEW)
        assert step() == before + 1
