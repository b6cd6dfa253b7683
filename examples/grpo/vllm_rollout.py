"""Rollouts from a vLLM server, which Unstick keeps on the trainer's latest version."""

import json
import sys
import urllib.request

import torch
import transformers

import unstick
from task import TOKENS, Group, prompt_for, score

# Its subscriber computes nothing, and leaves after each read.
READER = "report"


class VllmServer:
    def __init__(self, url: str, model: str) -> None:
        self._url = url.rstrip("/")
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(model)

    def follow(self, address: str) -> None:
        self._address, self._client = address, unstick.Client(address)
        self._client.add_engine(self._url, name="rollout")

    def stop(self) -> None:
        self._client.remove_engine("rollout")
        self._client.close()

    def sample(self, step: int, size: int) -> Group:
        prompt = prompt_for(step, self._tokenizer).input_ids[0].tolist()
        body = {"prompt": prompt, "n": size, "max_tokens": TOKENS, "temperature": 1, "seed": step}
        body |= {"return_token_ids": True, "return_weight_versions": True, "logprobs": 1}
        request = urllib.request.Request(
            f"{self._url}/v1/completions",
            json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        with urllib.request.urlopen(request, timeout=300) as response:
            choices = json.load(response)["choices"]

        # Each answer says which versions sampled it.
        versions = {span["version"] for choice in choices for span in choice["weight_versions"]}
        if versions != {str(current := self._client.status().current)}:
            sys.exit(f"The rollouts came from {sorted(versions)}, and not from version {current}.")
        padding = [self._tokenizer.eos_token_id] * TOKENS
        rows = [prompt + (choice["token_ids"] + padding)[:TOKENS] for choice in choices]
        log_probs = [(c["logprobs"]["token_logprobs"] + [0.0] * TOKENS)[:TOKENS] for c in choices]
        return score(torch.tensor(rows), torch.tensor(log_probs), current, self._tokenizer)

    def weights(self, names: list[str]) -> list[torch.Tensor]:
        """The sidecar's copy of the bits that were read back from the server."""
        shapes = {tensor.name: tensor.shape for tensor in self._client.manifest()}
        weights = {name: torch.empty(shapes[name], dtype=torch.bfloat16) for name in names}
        with unstick.Subscriber(self._address, name=READER) as subscriber:
            subscriber.load_into(weights)
        return list(weights.values())
