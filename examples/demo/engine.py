"""An inference engine: a bf16 model that takes each version."""

from pathlib import Path

import torch

import unstick
from model_source import load_model, load_tokenizer


class Engine:
    def __init__(self, address: str, folder: Path, name: str) -> None:
        torch.set_num_threads(1)
        self._folder = folder
        self._model = load_model(folder, torch.bfloat16)
        # Blank, so that whatever it answers later can only have come through Unstick.
        for parameter in self._model.parameters():
            parameter.data = torch.zeros_like(parameter)
        self._subscriber = unstick.Subscriber(address, name=name)

    def load(self) -> int:
        """Loads the current version. Returns the sum of its parameters' digests."""
        self._subscriber.load_into(dict(self._model.named_parameters()))
        return sum(map(unstick.digest, self._model.parameters())) % (1 << 128)

    def answer(self, question: str) -> str | None:
        if (tokenizer := load_tokenizer(self._folder)) is None:
            return None
        if tokenizer.chat_template:
            chat = [{"role": "user", "content": question}]
            question = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, tokenize=False
            )
        prompt = tokenizer(question, return_tensors="pt")
        tokens = self._model.generate(**prompt, max_new_tokens=8, do_sample=False)[0]
        return str(tokenizer.decode(tokens[prompt.input_ids.shape[1] :], skip_special_tokens=True))
