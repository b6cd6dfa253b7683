"""The format fp8, from `attach` into vLLM's own classes. PyTorch stands in for their kernels."""

import pytest

from support.sidecar import eventually
from support.trained import Trained
from support.vllm_classes import Rank


@pytest.mark.parametrize("mode", ["auto", "layerwise"])
@pytest.mark.parametrize(
    ("family", "size", "options"),
    [
        ("llama", 1, {}),
        ("llama", 2, {}),
        ("qwen3-moe", 2, {}),
        ("qwen3-moe", 2, {"enable_expert_parallel": True}),
    ],
)
def test_two_updates_equal_a_fresh_load(family, size, options, mode, serve, tmp_path):
    with Trained(family, serve(), tmp_path, "fp8") as run:
        reports = run.check_two_updates(
            lambda folder, number: Rank(folder, number, size, mode=mode, **options), size
        )
    # Only the experts are packed, and all else is read back.
    received = {name for report in reports for name in report["received"]}
    assert all(".experts." in name and name.endswith(".weight") for name in received), received


def test_a_bf16_model_is_refused_before_any_write(serve, tmp_path):
    with Trained("llama", serve(), tmp_path, "fp8") as run:
        run.step()
        rank = Rank(run.wide)
        with rank.posing():
            error = run.order(run.worker(rank.engine), "load")["error"]
    assert "in torch.bfloat16, and would cast its fp8 values with no scale" in error


def test_a_live_server_equals_a_fresh_one(serve, start_vllm, tmp_path):
    with Trained("qwen3-moe", serve(), tmp_path, "fp8") as run:
        with start_vllm(folder=run.start) as server:
            run.client.add_engine(server.url)
            run.deliver()
            earlier, engine = server.logprobs(), run.deliver()
            assert (engine.tensors_received, engine.quantizes) == (24, None)
            answer = server.logprobs()
        with start_vllm(folder=run.pull()) as fresh:
            assert earlier != answer == fresh.logprobs()


def test_a_server_that_quantizes_for_itself_is_told_apart(serve, start_vllm, tmp_path):
    with (
        Trained("llama", sidecar := serve(), tmp_path, "fp8") as run,
        start_vllm("--quantization", "fp8_per_block", folder=run.wide) as server,
    ):
        run.step()
        run.client.add_engine(server.url)
        assert "are fp8 already" in eventually(lambda: run.client.engines()[0].error)
        run.bridge.close()
        sidecar.cli("push", run.wide, "--step", 2, "--afresh")
        (engine,) = run.client.wait_for_engines(timeout=60)
        assert (engine.quantizes, engine.verification) == ("fp8_per_block", "received")
        assert [note.name for note in run.client.notes()].count("engine_quantizes") == 1
