"""Rollouts from rollout_server.py on other hosts, each of which samples a share of a group."""

import io
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from task import Group


def _ask(url: str, **request: object) -> Any:  # noqa: ANN401
    with urllib.request.urlopen(url, json.dumps(request).encode(), timeout=300) as response:
        return torch.load(io.BytesIO(response.read()), weights_only=True)


def _stack(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """A share whose answers all ended early is padded with zeros, which its mask leaves out."""
    return torch.nn.utils.rnn.pad_sequence([row for part in parts for row in part], True)


class RolloutHosts:
    def __init__(self, urls: list[str]) -> None:
        self._urls = [url.rstrip("/") for url in urls]
        self._pool = ThreadPoolExecutor(len(urls))

    def follow(self, address: str) -> None:
        """Each already follows the run, through the sidecar of its own host."""

    def stop(self) -> None:
        self._pool.shutdown()

    def sample(self, step: int, size: int) -> Group:
        hosts = len(self._urls)
        shares = [
            self._pool.submit(_ask, f"{url}/sample", step=step, size=share, seed=step * hosts + n)
            for n, url in enumerate(self._urls)
            if (share := len(range(n, size, hosts)))
        ]
        tokens, masks, rewards, log_probs, versions = zip(
            *(share.result() for share in shares), strict=True
        )
        if len(set(versions)) > 1:
            sys.exit(f"The rollouts came from several versions: {versions}.")
        return Group(
            _stack(tokens), _stack(masks), torch.cat(rewards), _stack(log_probs), versions[0]
        )

    def weights(self, names: list[str]) -> list[torch.Tensor]:
        """Those of the first host."""
        return list(_ask(f"{self._urls[0]}/weights", names=names))
