"""The real GRPOTrainer with a real vLLM in its own process, on a mixture of experts."""

import types

import pytest
import torch
from safetensors.torch import load_file

import unstick
from support import families, vllm_classes
from support.trained import differences


def test_each_sync_is_post_processed(serve, tmp_path, monkeypatch):
    import trl.generation.vllm_generation as generation
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    import unstick.integrations.trl

    start = families.save("qwen3-moe", tmp_path / "start", torch.bfloat16)
    small = {
        "enforce_eager": True,
        "block_size": 32,
        "kv_cache_memory_bytes": 1 << 26,
        "kernel_config": {"enable_jit_warmup": False},
        "compilation_config": {"custom_ops": ["none"]},
    }
    real = generation.LLM
    monkeypatch.setattr(generation, "LLM", lambda **options: real(**options | small))
    for name, value in {
        "MASTER_ADDR": "127.0.0.1",
        "RANK": "0",
        "WORLD_SIZE": "1",
        "LOCAL_RANK": "0",
    }.items():
        monkeypatch.setenv(name, value)
    trainer = GRPOTrainer(
        model=str(start),
        reward_funcs=lambda completion_ids, **_: [sum(ids) / 100 for ids in completion_ids],
        train_dataset=Dataset.from_dict({"prompt": ["a", "bc", "def", "g"]}),
        args=GRPOConfig(
            output_dir=str(tmp_path / "out"),
            use_cpu=True,
            use_vllm=True,
            vllm_mode="colocate",
            vllm_max_model_length=64,
            max_steps=2,
            learning_rate=1e-2,
            per_device_train_batch_size=4,
            num_generations=2,
            max_completion_length=4,
            save_strategy="no",
        ),
    )
    sidecar = serve()
    # So that the last version is the last sync's.
    with_unstick = unstick.integrations.trl.attach(
        trainer, address=sidecar.address, publish_every=None
    )
    trainer.train()
    with with_unstick.bridge as bridge:
        assert bridge.stats()["mismatch/log_probability_gap_max"] < 0.1
        sidecar.cli("pull", tmp_path / "pulled")
    worker = trainer.vllm_generation.llm.llm_engine.model_executor.driver_worker.worker
    engine = vllm_classes.VllmEngine(worker.get_model(), worker.vllm_config, worker.device)
    assert differences(engine, vllm_classes.Rank(tmp_path / "pulled").engine) == []


def test_a_model_that_the_reload_would_lose_is_refused(tmp_path):
    from unstick.engines.vllm.rank import check_reloadable

    rank = vllm_classes.Rank(folder := families.save("gpt-oss", tmp_path, torch.bfloat16))
    host = types.SimpleNamespace(
        get_model=lambda: rank.model, vllm_config=rank.config, device=rank.engine.device
    )
    with rank.posing(), pytest.raises(unstick.RefusedError, match="VLLM_RELOAD_MODE=direct"):
        check_reloadable(host, load_file(folder / "model.safetensors"))
