"""Small sums. An answer ends at its first wrong token, so a group shares one forward pass."""

import random
from typing import NamedTuple

import torch
import transformers

from .plan import Plan

# Written for this study. None has to do with arithmetic.
_UNRELATED = (
    "The harbour was quiet that morning, and the fishermen sat mending their nets in the sun",
    "To make a simple tomato soup, first soften an onion in butter over a low heat and",
    "def read_lines(path):\n    with open(path) as file:\n        return file.read().split()",
    "Plants take up water through their roots and lose it again through small pores in the leaves",
)
_UNRELATED_TOKENS = 16


class Problems(NamedTuple):
    prompts: torch.Tensor
    answers: torch.Tensor

    def draw(self, count: int, generator: torch.Generator) -> "Problems":
        rows = torch.randperm(len(self.answers), generator=generator)[:count]
        return Problems(self.prompts[rows], self.answers[rows])


def _texts(task: str) -> list[tuple[str, str]]:
    if task == "three tokens":
        return [(f"\n{a}+{b}=", str(a + b)) for a in range(100, 990) for b in range(1, 10)]
    pairs = [(a, b) for a in range(10) for b in range(10)]
    sums = [(f"\n{a}+{b}=", str(a + b)) for a, b in pairs if a + b < 10]
    return sums + [(f"\n{a}-{b}=", str(a - b)) for a, b in pairs if a >= b]


def problems_of(plan: Plan) -> tuple[Problems, Problems, Problems]:
    """To train on, held out, and texts that go on from their first token. Every seed has these."""
    problems = _texts(plan.task)
    random.Random(0).shuffle(problems)
    tokenizer = transformers.AutoTokenizer.from_pretrained(plan.model)
    prompts, answers = (
        torch.tensor(tokenizer(list(texts), add_special_tokens=False).input_ids)
        for texts in zip(*problems, strict=True)
    )
    if answers.shape[1] != len(problems[0][1]):
        raise ValueError(f"{plan.model} does not write a digit as one token")
    texts = tokenizer(list(_UNRELATED), add_special_tokens=False).input_ids
    unrelated = torch.tensor([tokens[:_UNRELATED_TOKENS] for tokens in texts])
    return (
        Problems(prompts[plan.held_out :], answers[plan.held_out :]),
        Problems(prompts[: plan.held_out], answers[: plan.held_out]),
        Problems(unrelated[:, :1], unrelated[:, 1:]),
    )
