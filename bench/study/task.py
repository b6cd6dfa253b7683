"""Sums and differences of two digits. The answer is one token, so a group shares a forward pass."""

import random
from typing import NamedTuple

import torch
import transformers


class Problems(NamedTuple):
    prompts: torch.Tensor
    answers: torch.Tensor

    def draw(self, count: int, generator: torch.Generator) -> "Problems":
        rows = torch.randperm(len(self.answers), generator=generator)[:count]
        return Problems(self.prompts[rows], self.answers[rows])


def training_and_held_out(model: str, held_out: int) -> tuple[Problems, Problems]:
    """The split is the same for every seed."""
    pairs = [(a, b) for a in range(10) for b in range(10)]
    problems = [(f"\n{a}+{b}=", str(a + b)) for a, b in pairs if a + b < 10]
    problems += [(f"\n{a}-{b}=", str(a - b)) for a, b in pairs if a >= b]
    random.Random(0).shuffle(problems)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts, answers = (
        torch.tensor(tokenizer(list(texts), add_special_tokens=False).input_ids)
        for texts in zip(*problems, strict=True)
    )
    if answers.shape[1] != 1:
        raise ValueError(f"{model} does not write a digit as one token")
    return (
        Problems(prompts[held_out:], answers[held_out:]),
        Problems(prompts[:held_out], answers[:held_out]),
    )
