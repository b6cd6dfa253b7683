"""Sampling groups of one-token answers, and the loss on them."""

import torch
from torch import Tensor


def sample(log_probabilities: Tensor, group: int, generator: torch.Generator) -> Tensor:
    """By inversion, so that the arms of one seed draw the same random numbers."""
    below = log_probabilities.exp().cumsum(-1)
    draws = torch.rand(len(below), group, generator=generator, dtype=below.dtype)
    return torch.searchsorted(below, draws * below[:, -1:])


def loss(log_probabilities: Tensor, rewards: Tensor) -> Tensor:
    """Each row is a group. One update for each rollout needs no clipping."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    return -(advantages * log_probabilities).mean()
