"""Each family, from `attach` into vLLM's own class."""

import types
from unittest import mock

import pytest
import torch

from support import families
from support.families import FAMILIES
from support.trained import Trained
from support.vllm_classes import Rank, vllm

SHARINGS = {
    "one rank": (1, {}),
    "tensor parallel": (2, {}),
    "expert parallel": (2, {"enable_expert_parallel": True}),
}
DENSE = ("llama", "qwen3", "gemma-3", "qwen2.5-vl")


# 0.35 reloads layerwise by default, and later releases directly.
CASES = [(family, "tensor parallel", "layerwise") for family in FAMILIES if family != "gpt-oss"]
CASES += [("qwen3-moe", "expert parallel", "layerwise"), ("gpt-oss", "tensor parallel", "direct")]
if not vllm.__version__.startswith("0.35."):
    CASES += [
        (f, s, "auto")
        for f in FAMILIES
        for s in SHARINGS
        if f not in DENSE or s != "expert parallel"
    ]


@pytest.mark.parametrize(("family", "sharing", "mode"), CASES)
def test_two_updates_equal_a_fresh_load(family, sharing, mode, serve, tmp_path):
    size, options = SHARINGS[sharing]
    with Trained(family, serve(), tmp_path) as run:
        run.check_two_updates(
            lambda folder, number: Rank(folder, number, size, mode=mode, **options), size
        )


def match(run, rank, **fields):
    with rank.posing():
        return run.order(run.worker(rank.engine), "match", **fields)


def test_gpt_oss_layer_by_layer_is_refused_before_any_write(serve, tmp_path):
    with Trained("gpt-oss", serve(), tmp_path) as run:
        run.step()
        assert "VLLM_RELOAD_MODE=direct" in match(run, Rank(run.start, mode="layerwise"))["error"]


def test_a_skip_waives_only_what_its_tensors_fill(serve, tmp_path):
    norm = "model.norm.weight"
    skip = {"names": {norm: None}, "skipped": {norm: norm}}
    with Trained("qwen3", serve(), tmp_path) as run:
        run.step()
        assert (
            "VLLM_RELOAD_MODE=layerwise"
            in match(run, Rank(run.start, mode="direct"), **skip)["error"]
        )

        rank = Rank(run.start, mode="layerwise")
        before = rank.model.model.norm.weight.clone()
        with rank.posing():
            report = run.order(run.worker(rank.engine), "load", **skip)
        assert (report["error"], report["unfilled"], report["version"]) == ("", [], 2)
        assert torch.equal(rank.model.model.norm.weight, before)

        larger = families.save("qwen3", tmp_path / "larger", torch.bfloat16, attention_bias=True)
        unfilled = match(run, Rank(larger, mode="layerwise"), **skip)["unfilled"]
        assert unfilled == [f"model.layers.{n}.self_attn.qkv_proj.bias" for n in range(2)]


def test_moving_experts_are_refused(serve, tmp_path):
    with Trained("qwen3-moe", serve(), tmp_path) as run:
        run.step()
        rank = Rank(run.start)
        rank.config.parallel_config.enable_eplb = True  # vLLM allows it only on a GPU.
        rank.engine = type(rank.engine)(rank.model, rank.config, rank.engine.device)
        assert "--enable-eplb" in match(run, rank)["error"]


def test_an_extensible_cache_lends_its_memory_for_a_load(serve, tmp_path):
    """The cache is a stand-in, since it needs a GPU. The loan is vLLM's."""
    from unstick.engines.vllm.rank import obey, worker_of

    with Trained("llama", serve(), tmp_path) as run:
        run.step()
        rank, limits = Rank(run.start), []
        cache = types.SimpleNamespace(torch_memory_limit=7, set_torch_memory_limit=limits.append)
        host = types.SimpleNamespace(
            get_model=lambda: rank.model,
            vllm_config=rank.config,
            device=rank.engine.device,
            model_runner=types.SimpleNamespace(extensible_kv_cache=cache),
            _kv_cache_reclaimable=True,
        )
        run.callback(worker_of(rank.model, rank.config, host.device).close)
        worker = types.SimpleNamespace(obey=lambda order: obey(host, order))
        with (
            rank.posing(),
            mock.patch(
                "vllm.v1.worker.extensible_kv_cache._release_for_weight_update", return_value=False
            ),
            mock.patch.object(torch.accelerator, "empty_cache"),
        ):
            assert (run.order(worker, "match")["error"], limits) == ("", [])
            assert (run.order(worker, "load")["error"], limits) == ("", [None, 7])
