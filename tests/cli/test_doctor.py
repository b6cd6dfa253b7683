"""`unstick doctor` on a running bridge. tests/stats has each alarm's own tests."""

import json

import numpy as np
import pytest

import unstick
from support.sidecar import eventually, fails, run
from support.stats import alarms
from support.weights import BF16, masters, publish

W = masters(5000)


def train(sidecar, rate, start=W, **options):
    with unstick.Publisher(sidecar.address, **options) as publisher:
        for step in range(5):
            publisher.publish({"w": start + np.float32(rate * step)}, step)


def doctor(sidecar, *flags):
    """Its exit code, text and JSON."""
    words = ["doctor", "--address", sidecar.address, *flags]
    text, data = run(*words), run(*words, "--json")
    assert (text.returncode, text.stderr) == (data.returncode, "")
    return text.returncode, text.stdout, json.loads(data.stdout)


def unwrapped(text):
    return " ".join(text.split())


def test_with_no_version_there_is_nothing_to_check(sidecar):
    assert doctor(sidecar) == (
        0,
        "Nothing to check: no run has a version yet.\n",
        {"alarms": [], "notes": [], "runs": []},
    )


def test_a_healthy_run_says_what_was_checked(sidecar):
    publish(sidecar, {"w": W}, 0)
    assert "there is no earlier version to compare with" in unwrapped(sidecar.cli("doctor"))
    publish(sidecar, {"w": W + np.float32(1e-4)}, 1)
    code, text, found = doctor(sidecar)
    assert (code, found) == (0, {"alarms": [], "notes": [], "runs": ["default"]})
    assert text.startswith("No alarms.\n")
    assert "5,000 of 5,000 compared with version 1" in text
    assert "sync not checked" in unwrapped(text)
    assert "mismatch not checked" in unwrapped(text)

    with unstick.Client(sidecar.address) as client:
        client.report_mismatch([-1.0, -2.0], [-1.0, -2.0], trainer_version=2, rollout_version=2)
    with (
        unstick.Subscriber(sidecar.address, name="engine", rank=0, world_size=2),
        unstick.Subscriber(sidecar.address, name="engine", rank=1, world_size=2),
    ):
        eventually(lambda: len(sidecar.run_status()["subscribers"]) == 2)
        text = sidecar.cli("doctor")
    assert "1 subscriber and 0 engines" in text
    assert "2 tokens at lag 0 in version 2" in text
    assert "not checked" not in text


def test_weights_that_cannot_be_checked_are_not_called_healthy(serve):
    sidecar = serve("--sample-every", "0")
    train(sidecar, 1e-4)
    assert "weights not checked: there is no sample" in unwrapped(sidecar.cli("doctor"))
    sidecar = serve()
    with pytest.warns(unstick.UnstickWarning, match="nothing is rounded"):
        publish(sidecar, {"count": np.arange(3)})
    assert "weights not checked: no tensor is rounded" in unwrapped(sidecar.cli("doctor"))


def test_it_exits_with_3_for_as_long_as_an_alarm_stands(sidecar):
    train(sidecar, 0)
    code, text, found = doctor(sidecar)
    (alarm,) = alarms(sidecar).alarms
    words = {"seen": alarm.seen, "cause": alarm.cause, "fix": alarm.fix}
    assert code == 3
    assert found["alarms"] == [
        {"name": "masters_frozen", "run": "default", "subject": None} | words
    ]
    assert unwrapped(text) == (
        "ALARM masters_frozen in run 'default' "
        f"seen {alarm.seen} cause {alarm.cause} fix {alarm.fix} 1 alarm."
    )
    assert max(map(len, text.splitlines())) <= 80

    publish(sidecar, {"w": W + np.float32(1e-4)}, 5)
    assert doctor(sidecar)[0] == 0


def test_a_note_is_no_alarm(sidecar):
    publish(sidecar, {"w": W.astype(BF16).astype(np.float32)})
    code, text, found = doctor(sidecar)
    assert (code, [note["name"] for note in found["notes"]]) == (0, ["masters_bf16"])
    assert text.startswith("NOTE masters_bf16")
    assert "No alarms, and 1 note." in text


def test_it_looks_at_all_runs_or_at_one(serve):
    sidecar = serve()
    start = masters(20_000).astype(BF16).astype(np.float32)
    train(sidecar, 2e-6, start, run="usual cast", mode="nearest")
    train(sidecar, 2e-6, start, run="unstuck")
    code, _, found = doctor(sidecar)
    named = [(alarm["run"], alarm["name"]) for alarm in found["alarms"]]
    assert (code, named) == (3, [("usual cast", "updates_sticking")])
    code, text, found = doctor(sidecar, "--run", "unstuck")
    assert (code, found["runs"], "usual" in text) == (0, ["unstuck"], False)


def test_an_alarm_names_its_subscriber(serve):
    sidecar = serve("--alarm-lag-seconds", "0")
    name = "{0} \"'=größe"
    with (
        unstick.Publisher(sidecar.address, run=name) as publisher,
        unstick.Subscriber(sidecar.address, run=name, name=name) as subscriber,
    ):
        publisher.publish({"w": W}, 0)
        subscriber.load_into({"w": np.zeros(W.shape, BF16)})
        publisher.publish({"w": 2 * W}, 1)
        eventually(lambda: alarms(sidecar).alarms)
        code, text, found = doctor(sidecar)
    assert (code, found["alarms"][0]["subject"]) == (3, name)
    assert text.startswith(f"ALARM subscriber_lagging in run '{name}', for '{name}'\n")


def test_a_failure_to_ask_is_no_verdict(sidecar):
    assert "run 'other' has no versions" in sidecar.fails("doctor", "--run", "other")
    assert "\\x1b[2J" in sidecar.fails("doctor", "--run", "\x1b[2J")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lr 1e-6", "--lr needs exactly one checkpoint"),
        ("--layers", "--layers needs a checkpoint"),
        ("a", "give the learning rate"),
        ("a --lr 1e-6 --run r", "--run does not go with a checkpoint"),
        ("a --lr 1e-6 --mode held", "--mode needs two checkpoints"),
        ("a --lr 1e-6 --layers --worst 1", "--worst does not go with --layers"),
        ("a b --lr 1e-6", "--lr needs exactly one checkpoint"),
        ("a b --seed 3", "--seed needs --mode"),
        ("a b c", "not expected: c"),
        *[(f"a --lr {lr}", "must be a positive number") for lr in ("0", "-1", "nan", "1e39", "1x")],
    ],
)
def test_flags_that_make_no_sense(flags, cause):
    result = run("doctor", *flags.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr


def test_an_empty_path_does_not_ask_the_bridge_instead():
    assert "path is empty" in fails("doctor", "")
