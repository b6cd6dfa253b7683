"""What the model is asked, and how its answers are scored."""

from typing import Any, NamedTuple

import torch

TOPICS = ["the sea", "snakes", "summer", "stars", "soup"]
TOKENS = 12


class Group(NamedTuple):
    tokens: torch.Tensor
    mask: torch.Tensor
    """Which of the completion's tokens count."""
    rewards: torch.Tensor
    log_probs: torch.Tensor
    """Of the completion's tokens, as the engine had them."""
    version: int | None
    """That it sampled with."""


def prompt_for(step: int, tokenizer: Any) -> Any:  # noqa: ANN401
    question = f"Say something about {TOPICS[step % len(TOPICS)]}."
    return tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )


def reward(answer: str) -> float:
    """A toy: the share of the letter s."""
    return answer.lower().count("s") / max(len(answer), 1)


def score(
    tokens: torch.Tensor,
    log_probs: torch.Tensor,
    version: int | None,
    tokenizer: Any,  # noqa: ANN401
) -> Group:
    answers = tokens[:, -log_probs.shape[1] :]
    ends = answers == tokenizer.eos_token_id
    texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
    rewards = torch.tensor([*map(reward, texts)])
    return Group(tokens, ends.cumsum(1) - ends.int() == 0, rewards, log_probs, version)
