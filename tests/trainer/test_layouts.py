"""Random conversions, followed by the tracer and then applied by each thing that applies one."""

import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file

import unstick
from support import training
from support.sidecar import fails, run, succeeds
from unstick.engines.worker import Engine, Worker
from unstick.layout import Box, Part, SavedTensor
from unstick.trainer.conversion import NoLayoutError, trace
from unstick.trainer.whole_tensors import as_saved

SHAPES = {"a": (4, 6, 8), "b": (4, 6, 8), "c": (6, 8), "d": (6, 8), "e": (12,), "f": (6, 8)}


def conversion(seed):
    def convert(t):
        draw = random.Random(seed)

        def turned(tensor):
            return tensor.mT.contiguous() if draw.random() < 0.4 else tensor

        halves = t["a"].chunk(2, draw.randrange(3))
        out = {
            f"a.{n}.{h}": one
            for h, half in enumerate(halves)
            for n, one in enumerate(map(turned, half.contiguous().unbind(draw.randrange(3))))
        }
        out["b"] = turned(t["b"])
        join = draw.choice([torch.cat, torch.stack])
        out["cd"] = turned(join([t["c"], t["d"]], draw.randrange(2)))
        return out | {
            "renamed": t["e"],
            "f": t["f"].reshape(3, 2, 4, 2) if draw.random() < 0.5 else t["f"],
        }

    return convert


class Halving(Engine):
    """Its loader takes the second half of each tensor's last dimension."""

    def __init__(self, saved, direct):
        model = torch.nn.ParameterDict(
            {
                n.replace(".", "_"): torch.zeros_like(self.mine(t)).contiguous()
                for n, t in saved.items()
            }
        )
        super().__init__(model, torch.device("cpu"))
        self.takes_directly = lambda parameter: direct

    @staticmethod
    def mine(tensor):
        return tensor[..., tensor.shape[-1] // 2 :]

    def load_weights(self, weights):
        for name, tensor in weights:
            self.model[name.replace(".", "_")].data.copy_(self.mine(tensor))


def model_of(seed):
    torch.manual_seed(seed)
    model = torch.nn.ParameterDict({name: torch.randn(shape) for name, shape in SHAPES.items()})
    return model, torch.optim.SGD(model.parameters(), 0.1)


@pytest.mark.parametrize("seed", range(12))
def test_files_streams_and_engines_get_what_the_conversion_makes(seed, sidecar, tmp_path):
    convert, (model, optimizer) = conversion(seed), model_of(seed)
    layout = trace(convert, SHAPES)
    with unstick.attach(
        model, optimizer, address=sidecar.address, layout=layout, seed=seed
    ) as bridge:
        optimizer.step()
        expected = {n: t.contiguous() for n, t in convert(training.served(sidecar.address)).items()}
        training.assert_same(
            dict(as_saved(bridge.whole_tensors("x", torch.device("cpu")), layout)), expected
        )
        bridge.save_pretrained(tmp_path / "saved")
        masters = {name: tensor.detach() for name, tensor in model.items()}
        for name, tensors in {"live": masters, "converted": convert(masters)}.items():
            bridge.record_rounding(tmp_path / name)
            save_file(
                {n: t.clone(memory_format=torch.contiguous_format) for n, t in tensors.items()},
                tmp_path / name / "model.safetensors",
            )
            succeeds("round", tmp_path / name, tmp_path / f"{name}-rounded")
    sidecar.cli("pull", tmp_path / "pulled")
    sidecar.cli("push", tmp_path / "converted", "--run", "again")
    sidecar.cli("pull", tmp_path / "pushed", "--run", "again")
    training.assert_same(load_file(tmp_path / "pulled/model.safetensors"), expected)
    for other in ("saved", "live-rounded", "converted-rounded", "pushed"):
        assert (tmp_path / other / "model.safetensors").read_bytes() == (
            tmp_path / "pulled/model.safetensors"
        ).read_bytes()

    for direct in (False, True):
        worker = Worker(engine := Halving(expected, direct))
        with torch.inference_mode(seed % 2 == 1):
            reply = worker.obey(
                json.dumps({"action": "load", "address": sidecar.address, "version": 1})
            )
        worker.close()
        assert reply["error"] == ""
        assert all(
            torch.equal(engine.model[n.replace(".", "_")], engine.mine(t))
            for n, t in expected.items()
        )


@pytest.mark.parametrize(
    ("convert", "cause"),
    [
        (lambda w: w * 2, "computes"),
        (lambda w: w.view(3, 2, 8).transpose(0, 1).reshape(6, 8), "interleaves"),
        (lambda w: w[::2], "interleaves"),
        (lambda w: w[:4], "drops"),
        (lambda w: w.zero_(), "writes"),
    ],
)
def test_a_conversion_that_moves_no_boxes_is_not_guessed_at(convert, cause):
    with pytest.raises(NoLayoutError, match=cause):
        trace(lambda tensors: {"w": convert(tensors["w"])}, {"w": (6, 8)})


def test_a_layout_is_kept_by_a_restart_and_inherited_and_a_bad_one_is_refused(sidecar):
    whole, masters = Box.whole([4]), {"w": torch.ones(4)}
    layout = [SavedTensor("v", (4,), (Part("w", whole, whole),))]
    with unstick.Publisher(sidecar.address, layout=layout) as publisher:
        publisher.publish(masters, 1)
    sidecar.stop()
    sidecar.start()
    with unstick.Publisher(sidecar.address) as publisher, unstick.Client(sidecar.address) as client:
        publisher.publish(masters, 2)
        assert client.layout() == layout
    half = [SavedTensor("v", (2,), (Part("w", Box.whole([2]), Box.whole([2])),))]
    with (
        unstick.Publisher(sidecar.address, layout=half) as publisher,
        pytest.raises(unstick.RefusedError, match="each element of 'w'"),
    ):
        publisher.publish(masters, 3)


def test_a_record_is_held_against_the_masters_beside_it(sidecar, tmp_path):
    (model, optimizer), folder, out = model_of(0), tmp_path / "masters", tmp_path / "out"
    with unstick.attach(
        model, optimizer, address=sidecar.address, mode="held", keep=["e"]
    ) as bridge:
        bridge.record_rounding(folder)
    masters = {name: tensor.detach() for name, tensor in model.items()}

    save_file(masters, weights := folder / "model.safetensors")
    assert "held" in succeeds("round", folder, out)
    assert load_file(out / "model.safetensors")["e"].dtype == torch.float32
    assert not (out / "unstick-rounding.json").exists()
    assert "has another --seed" in run("round", folder, out, "--seed", 9).stderr

    assert "has another --keep" in run("round", folder, out, "--keep", "a").stderr
    assert run("round", folder, out, "--keep", "e").stderr.count("another") == 0
    save_file({name: masters[name] for name in "abcde"}, weights)
    assert "were served: 'f'" in run("round", folder, out, check=True).stderr

    for edited, cause in (
        (masters | {"c": masters["c"] + 1e-6}, "float32 here, had other values at step 0"),
        (masters | {"c": masters["c"].bfloat16()}, "'c', which is bfloat16 here"),
        ({"a": masters["a"]}, "they lack"),
    ):
        save_file(edited, weights)
        assert cause in fails("round", folder, out)
    record = folder / "unstick-rounding.json"
    for text, cause in (
        ("{", "not a JSON object"),
        ('{"format": 2}', "later release"),
        ('{"format": 1}', "lacks the seed"),
    ):
        record.write_text(text)
        assert cause in fails("round", folder, out)
    record.unlink()
    assert "--step is required" in fails("round", folder, out)


@pytest.mark.parametrize("turned", [False, True])
def test_the_samples_tell_which_way_a_square_tensor_was_saved(sidecar, tmp_path, turned):
    model = torch.nn.ParameterDict({"bias": torch.randn(4), "w": torch.randn(4, 4).bfloat16()})
    model["w"].requires_grad_(False)
    layout = trace(lambda tensors: {"w": tensors["w"].mT}, {"w": (4, 4)})
    with unstick.attach(
        model, torch.optim.SGD([model["bias"]]), address=sidecar.address, layout=layout
    ) as bridge:
        bridge.record_rounding(tmp_path / "in")
    w = model["w"].detach()
    save_file(
        {"bias": model["bias"].detach(), "w": w.mT.contiguous() if turned else w},
        tmp_path / "in/model.safetensors",
    )
    succeeds("round", tmp_path / "in", tmp_path / "out.safetensors")
    assert torch.equal(load_file(tmp_path / "out.safetensors")["w"], w.mT)
