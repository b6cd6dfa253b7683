"""Sampling groups of answers, and the loss on them. Tensors are by prompt, place and answer."""

import torch
from torch import Tensor


def sample(log_probabilities: Tensor, group: int, generator: torch.Generator) -> Tensor:
    """By inversion, so that the arms of one seed draw the same random numbers."""
    below = log_probabilities.exp().cumsum(-1)
    draws = torch.rand(*below.shape[:2], group, generator=generator, dtype=below.dtype)
    return torch.searchsorted(below, draws * below[..., -1:])


def judge(tokens: Tensor, answers: Tensor) -> tuple[Tensor, Tensor]:
    """Each answer's reward, and which of its tokens came before it ended."""
    right_so_far = (tokens == answers[..., None]).cumprod(1)
    first = torch.ones_like(right_so_far[:, :1])
    return right_so_far[:, -1].double(), torch.cat([first, right_so_far[:, :-1]], 1).bool()


def loss(log_probabilities: Tensor, rewards: Tensor) -> Tensor:
    """Each row is a group of whole answers. One update for each rollout needs no clipping."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return -(advantages * log_probabilities).mean()
