"""A mixture of experts, from `attach` to a live server, which fuses and then repacks them."""

import pytest
import torch
from safetensors.torch import load_file

from support import gpu
from support.trained import Trained

STOCK = [
    "--weight-transfer-config",
    '{"backend":"nccl"}',
    "--worker-extension-cls",
    "support.stock_vllm.Extension",
]


@pytest.mark.parametrize(("mode", "ranks"), [("layerwise", 1), ("auto", 2)])
def test_two_updates_equal_a_fresh_server_and_are_received(
    serve, start_vllm, tmp_path, mode, ranks
):
    with Trained("qwen3-moe", serve(), tmp_path) as run:
        with start_vllm(folder=run.start, ranks=ranks, env={"VLLM_RELOAD_MODE": mode}) as server:
            run.client.add_engine(server.url)
            run.deliver()
            earlier, engine = server.logprobs(), run.deliver()
            assert (engine.verification, engine.tensors_received, engine.tensors_read_back) == (
                "received",
                24,
                21,
            )
            assert all(".experts." in name for name in engine.received)
            answer = server.logprobs()
        with start_vllm(folder=run.pull(), ranks=ranks) as fresh:
            assert earlier != answer == fresh.logprobs()


def test_a_stock_server_is_sent_the_checkpoints_tensors(double, serve, start_vllm, tmp_path):
    """On a CPU it does not repack experts after a reload, so the loader's calls must do."""
    env = {
        "VLLM_PLUGINS": "host",
        "VLLM_NCCL_SO_PATH": str(gpu.LIBRARY),
        "GPU_DOUBLE_ENGINE_GPU": "0",
    }
    with (
        Trained("mixtral", serve("--device", "cuda:1"), tmp_path) as run,
        start_vllm(*STOCK, folder=run.start, env=env) as server,
    ):
        server.rpc("save_what_arrives", tmp_path)
        assert run.client.add_engine(server.url).route == "nccl"
        run.deliver()
        assert run.deliver().tensors_read_back > 0
        pulled = load_file(run.pull() / "model.safetensors")
        assert {file.name for file in tmp_path.glob("*.weight")} == pulled.keys()
        assert all(torch.equal(torch.load(tmp_path / name), one) for name, one in pulled.items())
