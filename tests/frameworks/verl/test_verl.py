"""verl's own workers and configuration, called in the order of its trainer, without Ray."""

import asyncio
import json
import os
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

import unstick
from support import language_model, training
from support.job import run_job

PLUGIN = "unstick.integrations.verl"


@pytest.fixture
def folder(tmp_path, sidecar, monkeypatch):
    monkeypatch.setenv("UNSTICK_OPTIONS", json.dumps({"address": sidecar.address, "seed": 2}))
    run_job(None, generate, tmp_path / "model")
    return tmp_path


def generate(folder):
    language_model.generate(folder)


def configuration(folder, *overrides):
    import hydra
    import verl
    from verl.workers.rollout import base

    base._ROLLOUT_REGISTRY["vllm", "async"] = "support.verl_on_cpu.Rollout"
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    settings = [
        f"model.path={folder / 'model'}",
        f"model.external_lib={PLUGIN}",
        "model.use_remove_padding=false",
        "actor.ppo_micro_batch_size_per_gpu=1",
        "actor.use_torch_compile=false",
        "actor.fsdp_config.use_torch_compile=false",
        "actor.optim.lr=1e-3",
        "actor.optim.total_training_steps=9",
        "rollout.name=vllm",
        "rollout.tensor_model_parallel_size=1",
        "rollout.log_prob_micro_batch_size_per_gpu=1",
        *overrides,
    ]
    words = [f"actor_rollout_ref.{setting}" for setting in settings]
    words.append("+actor_rollout_ref.model.override_config.attn_implementation=sdpa")
    with hydra.initialize_config_dir(
        str(Path(verl.__file__).parent / "trainer/config"), version_base=None
    ):
        return hydra.compose("ppo_trainer", words).actor_rollout_ref


def actor_worker(config):
    """The asynchronous trainers' worker, which adds only the swap of masters to the usual one."""
    from verl.experimental.separation.engine_workers import DetachActorWorker

    worker = DetachActorWorker(config, "actor_rollout")
    worker.init_model()
    return worker


def sample(folder, weights, labels):
    """Rollouts of several lengths, with the log-probabilities that an engine would give."""
    import transformers

    engine = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="bfloat16")
    engine.load_state_dict(weights)
    rows = []
    for length, (first, last) in zip((3, 1, 2, 3), labels, strict=True):
        tokens = torch.randint(1, 200, (5 + length,))
        with torch.no_grad():
            logits = engine(tokens[None]).logits[0, 4:-1].float() / 0.7
        rows.append(
            {
                "input_ids": tokens,
                "prompts": tokens[:5],
                "responses": tokens[5:],
                "attention_mask": torch.ones_like(tokens),
                "position_ids": torch.arange(len(tokens)),
                "response_mask": torch.ones(length, dtype=torch.long),
                "loss_mask": torch.ones(length, dtype=torch.long),
                "rollout_log_probs": logits.log_softmax(-1)[range(length), tokens[5:]],
                "old_log_probs": torch.full((length,), -5.5),
                "advantages": torch.randn(length),
                "extra_fields": {"min_global_steps": first, "max_global_steps": last},
            }
        )
    return rows


def as_batch(rows, *, padded):
    """As verl's older trainer gives them to a worker, or else as its newer one does."""
    import numpy as np
    from verl import DataProto
    from verl.utils import tensordict_utils
    from verl.workers.utils.padding import left_right_2_no_padding

    if padded:
        extras = [row["extra_fields"] for row in rows]
        tensors = {
            key: torch.nn.utils.rnn.pad_sequence([row[key] for row in rows], batch_first=True)
            for key in rows[0].keys() - {"extra_fields"}
        }
        labels = {key: np.array([one[key] for one in extras], dtype=object) for key in extras[0]}
        data = left_right_2_no_padding(DataProto.from_dict(tensors, labels).to_tensordict())
    else:
        data = tensordict_utils.list_of_dict_to_tensordict(rows)
        # That stacks prompts of one length, which verl's own loss cannot take beside the rest.
        prompts = [row["prompts"] for row in rows]
        data["prompts"] = torch.nested.as_nested_tensor(prompts, layout=torch.jagged)
    tensordict_utils.assign_non_tensor(
        data, temperature=0.7, num_mini_batch=2, global_batch_size=4, compute_loss=False
    )
    return data


def masters_of(module):
    if not isinstance(module, FullyShardedDataParallel):
        return training.gathered(module)
    with module.summon_full_params(module, writeback=False):
        named = module.named_parameters(remove_duplicate=False)
        return {training.plain_name(name): p.detach().clone() for name, p in named}


def sync_colocated(worker, config, label):
    asyncio.run(worker.update_weights(global_steps=label))
    return worker.rollout.weights


def sync_apart(worker, config, label):
    """Each rank also plays a rollout worker, which gets only what Ray would send it."""
    from verl.checkpoint_engine.base import CheckpointEngineRegistry, CheckpointEngineWorker
    from verl.utils.config import omega_conf_to_dataclass

    rank, size = dist.get_rank(), dist.get_world_size()
    rollout = CheckpointEngineWorker(omega_conf_to_dataclass(config.rollout), None)
    prepared = [None] * size
    dist.all_gather_object(prepared, worker.execute_checkpoint_engine("prepare"))
    prepared += [rollout.execute_checkpoint_engine("prepare")] * size
    topology = CheckpointEngineRegistry.get("unstick").build_topology(size, size, prepared)
    for one, arguments in zip((worker, rollout), pickle.loads(pickle.dumps(topology)), strict=True):
        mine = {name: values[rank] for name, values in arguments.items()}
        one.execute_checkpoint_engine("init_process_group", **mine)
    for one in (worker, rollout):
        asyncio.run(one.update_weights(global_steps=label))
        one.execute_checkpoint_engine("finalize")
    return rollout.server_adapter.weights


def three_rounds(folder, strategy, backend):
    config = configuration(
        folder,
        f"actor.strategy={strategy}",
        "actor.fsdp_config.param_offload=true",
        f"rollout.checkpoint_engine.backend={backend}",
    )
    sync = sync_colocated if backend == "naive" else sync_apart
    worker = actor_worker(config)
    module = worker.actor.engine.module
    witness, served = language_model.Witness(module), []
    # Each round has two minibatches, so two optimizer steps.
    for step in (0, 2, 4):
        served.append(language_model.rounded(masters_of(module), step, "--seed", 2))
        training.assert_same(sync(worker, config, label := step // 2), served[-1])
        # In the second round one sample is stale, and one spans both syncs.
        labels = [(label, label)] * 2 + ([(0, 0), (0, 1)] if step == 2 else [(label, label)] * 2)
        rows = sample(folder, served[-1], labels)
        padded = strategy == "fsdp"
        if step < 4:  # The last round is in bypass mode.
            witness.seen.clear()
            worker.compute_log_prob(as_batch(rows, padded=padded))
            witness.assert_saw(served[-1])
        if step == 2:
            worker.save_checkpoint(str(folder / "saved"))
            if dist.get_rank() == 0:
                record = json.loads((folder / "saved/unstick-rounding.json").read_text())
                assert (record["seed"], record["step"]) == ("2", "2")
        metrics = worker.update_actor(as_batch(rows, padded=padded))["metrics"]
        assert metrics["unstick/version"] == [label + 1]
        assert 0 < metrics["unstick/mismatch/k3"][0] < 1e-3
    assert not training.same(served[1]["model.norm.weight"], served[2]["model.norm.weight"])

    worker.load_checkpoint(str(folder / "saved"))
    training.assert_same(sync(worker, config, 1), served[1])


@pytest.mark.parametrize(
    ("strategy", "backend"), [("fsdp", "naive"), ("fsdp2", "naive"), ("fsdp2", "unstick")]
)
def test_the_forward_pass_and_the_rollouts_get_the_served_bits(folder, sidecar, strategy, backend):
    run_job(2, three_rounds, folder, strategy, backend)
    assert training.published_steps(sidecar.address) == [0, 2, 4, 2]
    with unstick.Client(sidecar.address) as client:
        history = client.stats_range(1, 3)
    sequences = [
        [one.get(f"mismatch/{lag}sequences", 0) for lag in ("", "lag_1/", "lag_unknown/")]
        for one in history
    ]
    assert sequences == [[8, 0, 0], [4, 2, 2], [4, 0, 0]]
    assert (history[0]["mismatch/tokens"], history[0]["mismatch/temperature"]) == (18, 0.7)
    assert all(one["mismatch/log_probability_gap_max"] < 0.05 for one in history)


def swaps(folder, strategy, backend):
    """As the asynchronous trainers go through the steps between two syncs."""
    config = configuration(
        folder, f"actor.strategy={strategy}", f"rollout.checkpoint_engine.backend={backend}"
    )
    sync = sync_colocated if backend == "naive" else sync_apart
    worker = actor_worker(config)
    module = worker.actor.engine.module
    witness, rows = language_model.Witness(module), []

    def assert_computes_with(expected):
        witness.seen.clear()
        worker.compute_log_prob(as_batch(rows, padded=False))
        witness.assert_saw(expected)

    # The first masters are bf16 values, which every step would round alike.
    worker.update_actor(
        as_batch(sample(folder, sync(worker, config, 0), [(0, 0)] * 4), padded=False)
    )
    served = sync(worker, config, 1)
    rows += sample(folder, served, [(1, 1)] * 4)
    worker.save_model_to_cpu(0)
    assert_computes_with(served)
    for step in (4, 6):
        worker.update_actor(as_batch(rows, padded=False))
        masters = masters_of(module)
        worker.save_model_to_cpu(step)
        worker.restore_model_from_cpu(0)
        assert_computes_with(served)
        with pytest.raises(unstick.RefusedError, match="masters of step 2 are swapped in"):
            sync(worker, config, 2)
        worker.restore_model_from_cpu(step)
        worker.clear_cpu_model(step)
        training.assert_same(masters_of(module), masters)
    current = language_model.rounded(masters, 6, "--seed", 2)
    training.assert_same(sync(worker, config, 2), current)
    assert_computes_with(current)


@pytest.mark.parametrize(("strategy", "backend"), [("fsdp", "naive"), ("fsdp2", "unstick")])
def test_older_masters_that_are_swapped_in_give_the_bits_that_were_served(
    folder, sidecar, strategy, backend
):
    run_job(2, swaps, folder, strategy, backend)
    assert training.published_steps(sidecar.address) == [0, 2, 6]
    with unstick.Client(sidecar.address) as client:
        (figures,) = client.stats_range(2, 2)
    assert figures["mismatch/sequences"] == 3 * 8
    assert figures["mismatch/log_probability_gap_max"] < 0.05


def merged_lora(folder, strategy):
    import transformers
    from verl.utils import tensordict_utils

    config = configuration(
        folder, f"actor.strategy={strategy}", "model.lora_rank=2", "model.lora.merge=true"
    )
    worker = actor_worker(config)
    witness = language_model.Witness(worker.actor.engine.module)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype="bfloat16")

    def assert_computes_with(expected, **flags):
        data = as_batch(rows, padded=False)
        tensordict_utils.assign_non_tensor(data, **flags)
        witness.seen.clear()
        worker.compute_log_prob(data)
        witness.seen = [
            (name.removeprefix("base_model.model.").replace(".base_layer", ""), weight)
            for name, weight in witness.seen
            if ".lora_" not in name
        ]
        witness.assert_saw(expected)

    for label in range(3):
        served = sync_colocated(worker, config, label)
        training.assert_same(served, training.served(worker.actor.engine.bridge.address))
        rows = sample(folder, served, [(label, label)] * 4)
        assert_computes_with(served)
        assert_computes_with(base.state_dict(), no_lora_adapter=True)  # The reference policy.
        assert_computes_with(served)
        worker.update_actor(as_batch(rows, padded=False))
    name = "model.layers.0.mlp.up_proj.weight"
    assert not training.same(served[name], base.state_dict()[name])


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_a_lora_is_served_merged(folder, sidecar, strategy):
    run_job(2, merged_lora, folder, strategy)
    assert training.published_steps(sidecar.address) == [0, 2, 4]


def refusals(folder):
    with pytest.raises(unstick.RefusedError, match="a LoRA is served only merged"):
        actor_worker(configuration(folder, "actor.strategy=fsdp2", "model.lora_rank=2"))
    engine = actor_worker(configuration(folder, "actor.strategy=fsdp2")).actor.engine
    with pytest.raises(unstick.RefusedError, match="would send the masters"):
        engine.prime_delta_snapshots()
    with pytest.raises(unstick.RefusedError, match="only the strategies fsdp and fsdp2"):
        actor_worker(configuration(folder, "actor.strategy=fsdp_turbo"))
    os.environ["UNSTICK_OPTIONS"] = '{"format": "fp8"}'
    with pytest.raises(unstick.RefusedError, match="verl's sync carries no scales"):
        actor_worker(configuration(folder, "actor.strategy=fsdp2"))
    os.environ["UNSTICK_OPTIONS"] = "seed=3"
    with pytest.raises(unstick.RefusedError, match="must be a JSON object"):
        actor_worker(configuration(folder))


def test_what_would_bypass_the_served_bits_is_refused(folder):
    run_job(1, refusals, folder)
