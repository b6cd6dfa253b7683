"""verl's own workers with its Megatron engine, called in the order of its trainer, without Ray."""

import asyncio
import importlib.metadata
import json
import os
import pickle
import types
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import unstick
from support import families, training
from support.job import run_job

pytestmark = pytest.mark.skipif(
    not importlib.metadata.version("megatron-core").startswith("0.16."),
    reason="mbridge cannot be imported with this release of Megatron-Core",
)


@pytest.fixture
def folder(tmp_path, sidecar, monkeypatch):
    monkeypatch.setenv("UNSTICK_OPTIONS", json.dumps({"address": sidecar.address, "seed": 2}))
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "support.megatron_in_verl")
    monkeypatch.setenv("VERL_PLATFORM", "host")
    families.save("qwen3", tmp_path / "model", torch.bfloat16)
    return tmp_path


def worker_for(folder, *overrides):
    import hydra
    import verl
    from verl.workers.engine_workers import ActorRolloutRefWorker
    from verl.workers.rollout import base

    base._ROLLOUT_REGISTRY["vllm", "async"] = "support.verl_on_cpu.Rollout"
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    settings = [
        f"model.path={folder / 'model'}",
        "model.external_lib=unstick.integrations.verl",
        "model.use_remove_padding=false",
        "actor.megatron.vanilla_mbridge=true",
        "actor.megatron.use_remove_padding=false",
        "actor.ppo_micro_batch_size_per_gpu=1",
        "actor.optim.lr=1e-3",
        "actor.optim.clip_grad=0",
        "actor.optim.total_training_steps=9",
        "rollout.name=vllm",
        "rollout.tensor_model_parallel_size=1",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
        *overrides,
    ]
    words = ["model_engine=megatron", *(f"actor_rollout_ref.{one}" for one in settings)]
    for name in ("use_cpu_initialization=true", "masked_softmax_fusion=false"):
        words.append(f"+actor_rollout_ref.actor.megatron.override_transformer_config.{name}")
    with hydra.initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer/config"), version_base=None
    ):
        config = hydra.compose("ppo_trainer", words).actor_rollout_ref
    worker = ActorRolloutRefWorker(config, "actor_rollout")
    worker.init_model()
    return worker


def rollouts(folder, weights, label):
    """With the log-probabilities that transformers gives for the weights that were synced."""
    import transformers
    from verl.utils import tensordict_utils

    engine = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="float32")
    engine.load_state_dict(weights)
    random, rows = torch.Generator().manual_seed(label), []
    for length in (3, 1, 2, 3):
        tokens = torch.randint(1, 200, (5 + length,), generator=random)
        with torch.no_grad():
            log_probs = engine(tokens[None]).logits[0, 4:-1].log_softmax(-1)
        rows.append(
            {
                "input_ids": tokens,
                "prompts": tokens[:5],
                "responses": tokens[5:],
                "attention_mask": torch.ones_like(tokens),
                "position_ids": torch.arange(len(tokens)),
                "response_mask": torch.ones(length, dtype=torch.long),
                "loss_mask": torch.ones(length, dtype=torch.long),
                "rollout_log_probs": log_probs[range(length), tokens[5:]],
                "old_log_probs": torch.full((length,), -5.7),
                "advantages": torch.randn(length, generator=random),
                "extra_fields": {"min_global_steps": label, "max_global_steps": label},
            }
        )
    data = tensordict_utils.list_of_dict_to_tensordict(rows)
    data["prompts"] = torch.nested.as_nested_tensor(list(data["prompts"]), layout=torch.jagged)
    tensordict_utils.assign_non_tensor(data, temperature=1.0, num_mini_batch=2, global_batch_size=4)
    return data


def sync(worker, label):
    """For rollouts on other GPUs, each rank also plays a rollout worker."""
    from verl.checkpoint_engine.base import CheckpointEngineRegistry, CheckpointEngineWorker
    from verl.utils.config import omega_conf_to_dataclass

    if worker.config.rollout.checkpoint_engine.backend == "naive":
        asyncio.run(worker.update_weights(global_steps=label))
        return worker.rollout.weights
    rollout = CheckpointEngineWorker(omega_conf_to_dataclass(worker.config.rollout), None)
    offers = [None] * 2
    dist.all_gather_object(offers, worker.execute_checkpoint_engine("prepare"))
    _, theirs = CheckpointEngineRegistry.get("unstick").build_topology(2, 2, offers)
    mine = {name: values[dist.get_rank()] for name, values in theirs.items()}
    rollout.execute_checkpoint_engine("init_process_group", **pickle.loads(pickle.dumps(mine)))
    for one in (worker, rollout):
        asyncio.run(one.update_weights(global_steps=label))
    return rollout.server_adapter.weights


def three_rounds(folder, *overrides):
    from megatron.core.utils import unwrap_model
    from verl.utils import megatron_utils, tensordict_utils

    from support import megatron_weights

    worker = worker_for(folder, *overrides)
    engine = worker.actor.engine
    trainer = types.SimpleNamespace(
        family="qwen3",
        pretrained=engine.model_config.hf_config,
        config=engine.tf_config,
        models=unwrap_model(engine.module),
        parts=engine.optimizer.chained_optimizers,
    )
    witness, served, copies = megatron_weights.Witness(trainer), [], []

    def assert_computes_with(expected, label):
        data = rollouts(folder, expected, label)
        tensordict_utils.assign_non_tensor(data, compute_loss=False)
        witness.forget()
        worker.compute_log_prob(data)
        training.assert_same(witness.saw(), expected)

    for label in range(3):
        served.append(sync(worker, label))
        with engine.eval_mode():
            expected = megatron_weights.assert_serves_its_masters(trainer, engine.unstick)
        training.assert_same(served[-1], expected)
        assert_computes_with(expected, label)
        copies.append(megatron_utils.copy_megatron_model_to_cpu(engine.module))
        if label == 1:
            worker.save_checkpoint(str(folder / "saved"))
        if label < 2:
            output = worker.update_actor(rollouts(folder, expected, label))
    # mbridge has put each weight into Megatron, and it has come out where it was.
    training.assert_same(served[0], safetensors.torch.load_file(folder / "model/model.safetensors"))
    assert not training.same(served[1]["model.norm.weight"], served[2]["model.norm.weight"])
    # So verl's own export is the served model.
    exported = {}
    for file in (folder / "saved").rglob("*.safetensors"):
        exported |= safetensors.torch.load_file(file)
    training.assert_same(exported, served[1])

    # As the asynchronous trainers swap older weights in and out.
    for label in (0, 2):
        megatron_utils.restore_megatron_model_from_cpu(engine.module, copies[label])
        assert_computes_with(served[label], label)

    worker.load_checkpoint(str(folder / "saved"))
    assert_computes_with(served[1], 1)
    training.assert_same(sync(worker, 1), served[1])

    with pytest.raises(unstick.RefusedError, match="would send the masters"):
        engine.get_per_tensor_param_shard()
    with pytest.raises(unstick.RefusedError, match="LoRA is not supported under Megatron"):
        worker_for(folder, "model.lora.rank=2")
    return [] if output is None else list(tensordict_utils.get(output, "metrics"))


_SETTINGS = {
    "tensor parallel, offloaded and colocated": (
        "actor.megatron.tensor_model_parallel_size=2",
        "actor.megatron.param_offload=true",
        "actor.megatron.optimizer_offload=true",
    ),
    "data parallel and apart, resuming only the model": (
        "rollout.checkpoint_engine.backend=unstick",
        "actor.checkpoint.load_contents=[model]",
    ),
}


@pytest.mark.parametrize(("name", "last_step"), list(zip(_SETTINGS, (2, 4), strict=True)))
def test_the_forward_pass_and_the_rollouts_get_the_served_bits(folder, sidecar, name, last_step):
    logged, _ = run_job(2, three_rounds, folder, *_SETTINGS[name])
    assert "unstick/version" in logged
    assert training.published_steps(sidecar.address) == [0, 2, 4, last_step]
    with unstick.Client(sidecar.address) as client:
        history = client.stats_range(1, 2)
    assert [one["mismatch/log_probability_gap_max"] < 0.05 for one in history] == [True, True]
