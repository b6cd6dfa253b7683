"""Keeps a state directory and its weights as this release writes them.

Run it once for each new format, and leave the older fixtures as they are:

    PYTHONPATH=tests .venv/bin/python tests/stored/make_fixture.py tests/data/format-N
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import unstick
from support.scripted_engine import ScriptedEngine
from support.sidecar import Sidecar, eventually
from support.stored import files, model, publish_from
from support.weights import publish

QUESTIONS = [["versions"], ["versions", "--run", "half"], ["stats", "--from", "1", "--tensors"]]


def fill(head, member, weights):
    engine = ScriptedEngine(api_key="key-of-the-fixture")
    with unstick.Client(head.address) as client:
        client.add_engine(engine.url, name="kept", api_key=engine.api_key)
        for step in (1, 2, 3):
            publish_from([head.address, member.address], step, seed=7)
            client.wait_for_engines()
            eventually(lambda step=step: len(files(weights, step)) == 2)
        log_probs = -np.linspace(0.1, 3, 50)
        client.report_mismatch(log_probs, log_probs * 1.01, trainer_version=3, rollout_version=3)
    publish(head, model(1), 1, run="half", mode="fp16")
    with unstick.Publisher(head.address):  # A launch that never commits.
        pass
    return engine


def main(out):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        state, flags = Path(folder) / "state", ("--weights-dir", out / "weights")
        with (
            Sidecar(state, *flags) as head,
            Sidecar(Path(folder), "--join", head.address, *flags) as member,
        ):
            engine = fill(head, member, out / "weights")
            answers = [[words, head.json(*words)] for words in QUESTIONS]
            ledger_id = head.json("status")["sidecar"]["ledger_id"]
        engine.stop()
        for path in state.glob("*.sqlite"):
            shutil.copy(path, out)
    for lock in out.rglob("lock"):
        lock.unlink()
    # That is not stored, but says how things stand.
    text = json.dumps({"ledger_id": ledger_id, "answers": answers})
    stored = json.loads(
        text, object_hook=lambda one: {k: v for k, v in one.items() if k != "weights_held"}
    )
    (out / "expected.json").write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
