"""Reports how far GRPOTrainer's log-probabilities are from those that its rollouts had."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from transformers import LogitsProcessorList

from unstick.integrations._guard import ReportGuard
from unstick.trainer.reporting import Reporting

Batch = dict[str, Any]

# They travel in TRL's batch, which it shuffles and splits.
_ROLLOUT, _VERSION = "unstick_rollout_logps", "unstick_rollout_version"


class _Tokens(NamedTuple):
    trainer: torch.Tensor
    rollout: torch.Tensor
    mask: torch.Tensor
    version: int | None


@contextlib.contextmanager
def _replaced(owner: object, name: str, method: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(owner)
    before = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        if before is None:
            del attributes[name]
        else:
            attributes[name] = before


class _Recorder:
    """A logits processor that notes the log-probability of each token that is then sampled."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._next: tuple[int, torch.Tensor] | None = None
        self.columns: list[torch.Tensor] = []

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        self.see(input_ids)
        # transformers applies the temperature after a caller's processors.
        self._next = input_ids.shape[1], (scores / self._temperature).log_softmax(-1)
        return scores

    def see(self, tokens: torch.Tensor) -> None:
        if self._next is not None:
            (position, log_probs), self._next = self._next, None
            self.columns.append(log_probs.gather(1, tokens[:, position : position + 1]))


class MismatchReporter:
    """It adds no forward pass, and reports each token once. It is idle until it has a bridge."""

    def __init__(self, trainer: Any) -> None:  # noqa: ANN401
        self.bridge: Reporting | None = None
        self._trainer = trainer
        self._guard = ReportGuard()
        self._waiting: list[_Tokens] = []
        self._trls_generate: Callable[[object], Batch] = trainer._generate_and_score_completions
        self._trls_loss = trainer._compute_loss
        trainer._generate_and_score_completions = self._generate
        trainer._compute_loss = self._loss

    @staticmethod
    def of(trainer: object) -> "MismatchReporter | None":
        """None for the trainers that keep no log-probability for each token."""
        is_grpo = any(kind.__name__ == "GRPOTrainer" for kind in type(trainer).__mro__)
        return MismatchReporter(trainer) if is_grpo else None

    def send(self) -> None:
        """All at once, so that the host does not wait for the GPU after each micro-batch."""
        waiting, self._waiting = self._waiting, []
        if waiting and (bridge := self.bridge) is not None and not bridge.closed:
            self._guard.run(lambda: self._report(bridge, waiting))

    def _report(self, bridge: Reporting, waiting: list[_Tokens]) -> None:
        bridge.report_mismatch(
            [row for one in waiting for row in one.trainer.cpu()],
            [row for one in waiting for row in one.rollout.cpu()],
            mask=[row for one in waiting for row in one.mask.cpu()],
            rollout_version=[one.version for one in waiting for _ in range(len(one.mask))],
            temperature=self._trainer.temperature,
        )

    def _generate(self, inputs: object) -> Batch:
        if self.bridge is None or self.bridge.closed or self._guard.failed:
            return self._trls_generate(inputs)
        with self._recording() as columns:
            batch = self._trls_generate(inputs)
        rollout = torch.cat(columns, 1) if columns else batch.get("sampling_per_token_logps")
        if rollout is None:
            return batch
        # TRL has just synced vLLM, but a function of the user's may sample from anything.
        version = None if self._trainer.rollout_func else self.bridge.forward_version
        if "old_per_token_logps" in batch:
            self._note(batch["old_per_token_logps"], rollout, batch, version)
            self.send()
        else:  # No optimizer step comes between this and the loss.
            batch |= {_ROLLOUT: rollout, _VERSION: torch.tensor(version or 0, device="cpu")}
        return batch

    @contextlib.contextmanager
    def _recording(self) -> Iterator[list[torch.Tensor]]:
        """TRL keeps no log-probabilities when transformers generates."""
        trainer = self._trainer
        if (
            trainer.use_vllm
            or trainer.rollout_func
            or trainer.tools
            or trainer.generation_config.get_generation_mode() != "sample"
        ):
            yield []
            return
        recorder = _Recorder(trainer.generation_config.temperature or 1.0)
        generate = trainer.model.generate

        def recorded(*args: object, **kwargs: Any) -> torch.Tensor:  # noqa: ANN401
            processors = LogitsProcessorList([*kwargs.pop("logits_processor", ()), recorder])
            tokens: torch.Tensor = generate(*args, logits_processor=processors, **kwargs)
            recorder.see(tokens)
            return tokens

        with _replaced(trainer.model, "generate", recorded):
            yield recorder.columns

    def _loss(self, model: torch.nn.Module, inputs: Batch) -> object:
        if (rollout := inputs.pop(_ROLLOUT, None)) is None:
            return self._trls_loss(model, inputs)
        version = int(inputs.pop(_VERSION)) or None
        compute = self._trainer._get_per_token_logps_and_entropies
        results = []

        def noted(*args: object, **kwargs: object) -> object:
            results.append(compute(*args, **kwargs))
            return results[-1]

        with _replaced(self._trainer, "_get_per_token_logps_and_entropies", noted):
            loss = self._trls_loss(model, inputs)
        if results:
            self._note(results[0][0], rollout, inputs, version)
        if not self._trainer.model.training:
            self.send()
        return loss

    def _note(
        self, trainer: torch.Tensor, rollout: torch.Tensor, batch: Batch, version: int | None
    ) -> None:
        mask = batch["completion_mask"] * batch.get("tool_mask", 1)
        self._waiting.append(_Tokens(trainer.detach(), rollout[:, : mask.shape[1]], mask, version))
