"""A stand-in for verl's rollout engines on Ray: transformers samples, with the weights it is sent.

Each server saves what it receives as UNSTICK_TEST_RECEIVED/REPLICA-LABEL.safetensors.
"""

import os
from pathlib import Path

import ray
import torch
import transformers
from safetensors.torch import save_file
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.replica import RolloutReplica, TokenOutput

from support.verl_on_cpu import Rollout


class Server:
    def __init__(self, replica, path, length):
        self._replica, self._length, self._label = replica, length, None
        config = transformers.AutoConfig.from_pretrained(path)
        self._model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def load(self, weights, label):
        self._model.load_state_dict(weights)
        self._label = label
        folder = Path(os.environ["UNSTICK_TEST_RECEIVED"])
        copies = {name: tensor.clone() for name, tensor in weights.items()}
        save_file(copies, folder / f"{self._replica}-{label}.safetensors")

    @torch.no_grad()
    def generate(self, prompt_ids, sampling_params, **_):
        tokens, log_probs = list(prompt_ids), []
        for _ in range(self._length):
            logits = self._model(torch.tensor([tokens])).logits[0, -1].float()
            chances = (logits / sampling_params["temperature"]).log_softmax(-1)
            tokens.append(int(chances.exp().multinomial(1)))
            log_probs.append(float(chances[tokens[-1]]))
        return TokenOutput(
            token_ids=tokens[len(prompt_ids) :],
            log_probs=log_probs,
            stop_reason="completed",
            num_preempted=0,
            extra_fields={"global_steps": self._label},
        )

    def _nothing(self, **_):
        """It keeps no cache, and finishes each request before it takes the next call."""

    sleep = wake_up = abort_all_requests = resume_generation = _nothing
    clear_kv_cache = release_kv_cache = resume_kv_cache = _nothing


class Replica(RolloutReplica):
    async def launch_servers(self):
        self._server_address = name = f"server-{self.replica_rank}"
        path = omega_conf_to_dataclass(self.model_config).local_path
        server = ray.remote(Server).options(name=name)
        self._server_handle = server.remote(self.replica_rank, path, self.config.response_length)
        self.servers = [self._server_handle]


class Adapter(Rollout):
    def __init__(self, config, model_config, device_mesh, replica_rank=None):
        self.replica_rank, place = divmod(
            int(os.environ["RANK"]), config.tensor_model_parallel_size
        )
        self.replica_rank = self.replica_rank if replica_rank is None else replica_rank
        self.is_leader_rank = place == 0

    async def update_weights(self, weights, global_steps=None, **_):
        await super().update_weights(weights)
        if self.is_leader_rank:
            await ray.get_actor(f"server-{self.replica_rank}").load.remote(
                self.weights, global_steps
            )


def compute_score(solution_str, **_):
    return sum(solution_str.encode()) % 97 / 97
