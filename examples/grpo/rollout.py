"""The rollout process: a bf16 model that takes each version, and samples from it."""

import contextlib
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from typing import Any, cast

import torch
import transformers

import unstick
from policy import load_model
from task import TOKENS, Group, prompt_for, score


class Engine:
    def __init__(self, name: str, device: torch.device) -> None:
        self._lock = threading.Lock()  # Never sample from a mix of two versions.
        self._stopping = False
        self._held: int | None = None
        self._worker = ThreadPoolExecutor(1)
        self._loading = self._worker.submit(self._load, name, device)

    def _load(self, name: str, device: torch.device) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self._model = load_model(name, torch.bfloat16, device)
        # Blank, so that whatever it says can only have come through Unstick.
        for parameter in self._model.parameters():
            parameter.detach().zero_()

    def follow(self, address: str | None, name: str = "rollout") -> None:
        self._loading.result()
        self._following = self._worker.submit(self._follow, address, name)

    def _follow(self, address: str | None, name: str) -> None:
        with unstick.Subscriber(address, name=name) as subscriber:
            while not self._stopping:
                with self._lock:
                    weights = self._model.state_dict()
                    with contextlib.suppress(unstick.DeadlineError, unstick.NotFoundError):
                        subscriber.load_into(weights, newer_than=subscriber.held, timeout=0)
                    self._held = subscriber.held
                threading.Event().wait(0.1)

    def wait(self) -> None:
        """Until it is stopped. It raises if a load has failed."""
        self._following.result()

    def stop(self) -> None:
        self._stopping = True
        self.wait()

    def sample(self, step: int, size: int, seed: int | None = None) -> Group:
        prompt = prompt_for(step, self._tokenizer).to(self._model.device)
        torch.manual_seed(step if seed is None else seed)
        with self._lock:
            version = self._held
            output = self._model.generate(
                **prompt,
                do_sample=True,
                top_k=0,
                max_new_tokens=TOKENS,
                num_return_sequences=size,
                output_logits=True,
                return_dict_in_generate=True,
            )
        log_probs = self._model.compute_transition_scores(
            output.sequences, output.logits, normalize_logits=True
        )
        return score(output.sequences.cpu(), log_probs.cpu(), version, self._tokenizer)

    def weights(self, names: list[str]) -> list[torch.Tensor]:
        with self._lock:
            return [self._model.get_parameter(name).detach().to("cpu", copy=True) for name in names]


class _Process(BaseManager):
    pass


_Process.register("Engine", Engine)


def start_engine(name: str, device: torch.device) -> Engine:
    """Its methods run in a process of its own, which ends with this one."""
    process: Any = _Process(ctx=multiprocessing.get_context("spawn"))
    process.start()
    return cast(Engine, process.Engine(name, device))
