"""The plug-in with layers on other ranks, and with fused experts, from `attach` on."""

import pytest
from safetensors.torch import load_file

import support.sglang_classes  # noqa: F401  (It lets this process train.)
from support.sglang_server import KEY, LOADER
from support.trained import Trained


@pytest.mark.parametrize(
    ("family", "flag", "route"),
    [
        ("qwen3", "--pp-size", "plugin"),
        ("qwen3-moe", "--tp-size", "plugin"),
        ("qwen3-moe", "--tp-size", "folder"),
    ],
)
def test_two_updates_equal_a_fresh_server(start, serve, tmp_path, family, flag, route):
    with Trained(family, serve(), tmp_path, max_position_embeddings=2048) as run:
        with start(*LOADER, flag, 2, folder=run.start) as engine:
            run.client.add_engine(
                engine.url, api_key=KEY, folder=tmp_path / "versions" if route == "folder" else None
            )
            run.deliver()
            earlier, status = engine.logprobs(), run.deliver()
            answer = engine.logprobs()
        tensors = len(load_file(run.start / "model.safetensors"))
        assert (status.ranks, status.tensors_read_back) == (2, tensors if route == "plugin" else 0)
        with start(flag, 2, folder=run.pull()) as fresh:
            assert earlier != answer == fresh.logprobs()
