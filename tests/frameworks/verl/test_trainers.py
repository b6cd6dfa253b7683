"""verl's own commands, on a local Ray, with a stand-in for the rollout engine.

Unstick's settings and commands are those of the guide.
"""

import json
import math
import os
import secrets
import signal
import socket
import subprocess
import sys

import pandas
import pytest
from safetensors.torch import load_file

import unstick
from support import language_model, training
from support.guides import Shell, blocks

GUIDE = "docs/guides/verl.md"
_, ATTACH, OTHER_GPUS, SAVE_WHOLE, ROUND = blocks(GUIDE, "sh")

COMMON = f"""
    {ATTACH} {SAVE_WHOLE}
    algorithm.adv_estimator=grpo
    data.max_prompt_length=16 data.max_response_length=4 data.dataloader_num_workers=0
    actor_rollout_ref.model.use_remove_padding=false
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa
    actor_rollout_ref.actor.strategy=fsdp2
    actor_rollout_ref.actor.ppo_mini_batch_size=2
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2
    actor_rollout_ref.actor.use_torch_compile=false
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=false
    actor_rollout_ref.actor.optim.lr=1e-3
    actor_rollout_ref.rollout.name=stand_in
    actor_rollout_ref.rollout.n=2
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=2
    actor_rollout_ref.rollout.agent.num_workers=1
    reward.num_workers=1 reward.custom_reward_function.path=pkg://support.verl_on_ray
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    trainer.device=cpu trainer.logger=[file] trainer.val_before_train=false trainer.test_freq=-1
    trainer.save_freq=3 trainer.default_local_dir=checkpoints trainer.total_epochs=1
    ray_kwargs.ray_init.num_cpus=40 +ray_kwargs.ray_init.num_gpus=2
    +ray_kwargs.ray_init.address=local +ray_kwargs.ray_init.include_dashboard=false
    +ray_kwargs.ray_init.object_store_memory=200000000
"""
APART = f"""
    {OTHER_GPUS}
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 trainer.n_gpus_per_node=1
"""
# Each takes two optimizer steps between syncs. The last two swap older masters in for the second.
TRAINERS = {
    "sync": """
        verl.trainer.main_ppo data.train_batch_size=4 trainer.total_training_steps=3
        trainer.n_gpus_per_node=2 actor_rollout_ref.rollout.tensor_model_parallel_size=2
    """,
    "colocate_async": """
        verl.trainer.main_ppo data.train_batch_size=4 trainer.total_training_steps=3
        trainer.v1.trainer_mode=colocate_async
        trainer.n_gpus_per_node=1 actor_rollout_ref.rollout.tensor_model_parallel_size=1
    """,
    "separate_async": f"""
        verl.trainer.main_ppo data.train_batch_size=4 trainer.total_training_steps=3 {APART}
        trainer.v1.trainer_mode=separate_async trainer.v1.separate_async.parameter_sync_step=2
        actor_rollout_ref.rollout.nnodes=1 actor_rollout_ref.rollout.n_gpus_per_node=1
    """,
    "fully_async": f"""
        verl.experimental.fully_async_policy.fully_async_main data.train_batch_size=0 {APART}
        actor_rollout_ref.hybrid_engine=false algorithm.rollout_correction.bypass_mode=false
        async_training.trigger_parameter_sync_step=2
        rollout.n_gpus_per_node=1 rollout.total_rollout_steps=12
    """,
}


def prepare(folder):
    language_model.generate(folder / "model")
    rows = [
        {
            "data_source": "letters",
            "prompt": [{"role": "user", "content": f"Say {number}"}],
            "reward_model": {"ground_truth": ""},
        }
        for number in range(40)
    ]
    pandas.DataFrame(rows).to_parquet(folder / "prompts.parquet")


def environment(folder, ray_folder, address):
    if [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise RuntimeError("Ray listens on every interface: use tools/test-frameworks")
    # Even with usage statistics off, Ray would ask the clouds' metadata services where it is
    # unless it has this file, and would report that they are off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    exports, *_ = blocks(GUIDE, "sh", {"unix:/tmp/unstick-$UID/sidecar.sock": address})
    return os.environ | {
        **Shell(folder).exports(exports),
        "HOME": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
        # Otherwise its processes ask for the route to a public address, to learn their own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_TMPDIR": str(ray_folder),
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "GLOO_SOCKET_IFNAME": "lo",
        "VERL_FILE_LOGGER_PATH": str(folder / "metrics.jsonl"),
        "UNSTICK_TEST_RECEIVED": str(folder),
    }


def train(trainer, folder, env):
    module, *settings = TRAINERS[trainer].split()
    settings += [f"data.{part}_files={folder}/prompts.parquet" for part in ("train", "val")]
    settings += [f"actor_rollout_ref.model.path={folder}/model"]
    command = [sys.executable, "-m", module, *COMMON.split(), *settings]
    with (folder / "log").open("w") as log:
        job = subprocess.Popen(
            command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True
        )
        try:
            assert job.wait() == 0, (folder / "log").read_text()[-6000:]
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_verls_trainers_serve_the_bits_and_log_the_figures(trainer, tmp_path, short_path, sidecar):
    if trainer != "separate_async" and not os.environ.get("UNSTICK_TEST_ALL_TRAINERS"):
        pytest.skip("each takes minutes to start: UNSTICK_TEST_ALL_TRAINERS=1 runs them all")
    prepare(tmp_path)
    train(trainer, tmp_path, environment(tmp_path, short_path, sidecar.address))

    assert training.published_steps(sidecar.address) == [0, 2, 4, 6]
    last = max(tmp_path.glob("*-3.safetensors"))
    training.assert_same(received := load_file(last), training.served(sidecar.address))
    Shell(tmp_path).run(ROUND)
    rounded = load_file(tmp_path / "trained/model.safetensors")
    assert received.keys() - rounded.keys() <= {"lm_head.weight"}
    training.assert_same(rounded, {name: received[name] for name in rounded})

    with unstick.Client(sidecar.address) as client:
        history = client.stats_range(1, 3)
    # Each step's 8 samples are compared with the version that it began with, also after a swap.
    lags = ("", "lag_1/", "lag_2/", "lag_unknown/")
    counts = [[one.get(f"mismatch/{lag}sequences", 0) for lag in lags] for one in history]
    assert [(sum(known), unknown) for *known, unknown in counts] == [(8, 0)] * 3
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    logged = [one for line in lines if "actor/loss" in (one := json.loads(line)["data"])]
    # The fully asynchronous trainer averages each line over steps on both sides of a sync.
    assert [math.ceil(one["actor/unstick/version"]) for one in logged] == [1, 2, 3]
    assert logged[-1]["actor/unstick/changed"] > 0.5
    assert logged[-1]["actor/unstick/update_delivered"] == pytest.approx(1, abs=0.1)
    assert "actor/unstick/alarms" in logged[-1]
    assert 0 < logged[0]["actor/unstick/mismatch/k3"] < 1e-3
