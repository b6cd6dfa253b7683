"""The guides' commands do what the pages say. verl's and vLLM's run in those frameworks' tests."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support import language_model, training
from support.guides import MODEL, Shell, blocks, local_host
from support.network import Network
from support.sidecar import ROOT


@pytest.fixture
def model(tmp_path):
    return Path(language_model.generate(tmp_path / "model"))


@pytest.fixture
def shell(tmp_path):
    with Shell(tmp_path) as made:
        yield made


def weights_in(folder):
    return load_file(folder / "model.safetensors")


def as_a_line(output):
    return " ".join(output.split())


def test_see_whether_a_run_is_stuck(shell, model, tmp_path):
    page = "docs/guides/stuck.md"
    before, afterwards = blocks(page, "sh")
    assert re.search(r"would first show it after \d+ steps", as_a_line(shell.run(before)))

    (script,), (shown,) = blocks(page, "python"), blocks(page, "text")
    pattern = r"delivered: ([\d.]+)\n(\w+): .*\n"
    found, expected = (re.search(pattern, text) for text in (shell.python(script), shown))
    assert float(found[1]) == pytest.approx(float(expected[1]), abs=0.05)
    assert found[2] == expected[2]

    trained = shutil.copytree(model, tmp_path / "checkpoint-100")
    moved = {name: weight.float() + 1e-6 for name, weight in weights_in(model).items()}
    save_file(moved, trained / "model.safetensors")
    said = as_a_line(shell.run(afterwards))
    assert float(re.search(r"deliver ([\d.]+) of the update", said)[1]) < 0.1


@pytest.mark.parametrize("call", ["attach", "observe"])
def test_add_it_to_trl(shell, model, call):
    page = "docs/guides/trl.md"
    (script,) = blocks(page, "python", {MODEL: model, ".attach(": f".{call}("})
    *_, line = re.findall(r"{'loss'.*}", shell.python(script))
    logged = {name: float(value) for name, value in ast.literal_eval(line).items()}
    assert set(re.findall(r"`(unstick/\S+)`", (ROOT / page).read_text())) <= logged.keys()
    delivered, usual = (logged[f"unstick/update_delivered{end}"] for end in ("", "_nearest"))
    assert usual < 0.2
    assert logged["unstick/mismatch/k3"] < 0.01
    if call == "attach":
        assert delivered == pytest.approx(1, abs=0.25)
        assert logged["unstick/alarms"] == 0
    else:
        assert delivered == usual


def test_save_the_model(shell, model, sidecar, tmp_path):
    page = "docs/guides/save.md"
    (script,) = blocks(page, "python", {MODEL: model})
    from_checkpoint, from_job = blocks(page, "sh")
    address = f"export UNSTICK_ADDRESS={sidecar.address}\n"
    shell.run(f"{address}python -", script)
    shell.run(from_checkpoint)
    shell.run(address + from_job)

    served, masters = (weights_in(tmp_path / name) for name in ("trained", "checkpoint"))
    for name in ("trained", "rounded", "pulled"):
        training.assert_same(weights_in(tmp_path / name), served)
        assert {"config.json", "tokenizer.json"} <= {
            one.name for one in (tmp_path / name).iterdir()
        }
    assert {weight.dtype for weight in served.values()} == {torch.bfloat16}
    assert {weight.dtype for weight in masters.values()} == {torch.float32}
    assert not all(torch.equal(masters[name].bfloat16(), served[name]) for name in served)


def test_run_it_on_a_cluster(model, tmp_path, short_path, monkeypatch):
    with Network() as network:

        def add_host(name, folder):
            monkeypatch.setenv("UNSTICK_RUNTIME_DIR", str(short_path / name))
            shell = network.enter_context(Shell(folder, network.add_host()[1]))
            return shell, blocks("docs/guides/cluster.md", "sh", local_host())

        (tmp_path / "deploy").symlink_to(ROOT / "deploy")
        head, (make_secrets, start, _, push, _, _) = add_host("head", tmp_path)
        head.run(make_secrets)
        head.start(start)

        (there := tmp_path / "other").mkdir()
        for name in ("ca.crt", "member.token"):
            shutil.copy(tmp_path / "secrets" / name, there)
        other, (_, _, join, _, pull, export) = add_host("other", there)
        other.start(join)

        status = head.run(push)
        assert len(re.findall(r"(?m) Gloo .* up$", status)) == 2
        assert "run 'trial': version 1," in status
        other.run(pull)
        training.assert_same(weights_in(there / "copy"), weights_in(model))

        (job,) = blocks("README.md", "python")
        other.run(f"{export}python -", job)
        versions = json.loads(head.run("unstick versions --json"))
        assert [version["step"] for version in versions] == [0, 1]
