"""What is run. Each plan was fixed from pilots with seed 0, before its arms were compared."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

SEEDS = (1, 2, 3)


@dataclass(frozen=True)
class Plan:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    steps: int = 60
    evaluate_every: int = 5
    held_out: int = 40
    prompts: int = 12
    group: int = 16
    rate: float = 1e-6
    raised_rate: float = 4e-6
    """The least whole multiple at which nearest would have delivered the pilot's final update."""
    fp16_loss_scale: float = 128.0
    start: Literal["bf16", "fp8", "off-grid"] = "bf16"
    """Where the masters lie at first."""
    task: Literal["one token", "three tokens"] = "one token"
    lora_rank: int = 0
    matched_reward: float = 0.7
    """Where the arms' KL is compared at equal progress."""


class Arm(NamedTuple):
    label: str
    served: Literal["float32", "float16", "bfloat16"]
    mode: Literal["nearest", "stochastic", "held", "fp16"] | None
    """None if nothing is rounded: the masters have the served type."""
    trainer_rounds_to_nearest: bool = False
    raised_rate: bool = False
    format: Literal["bf16", "fp8"] = "bf16"
    engine_quantizes: bool = False


ARMS = {
    "fp32": Arm("fp32", "float32", None),
    "fp16": Arm("fp16", "float16", "fp16"),
    "nearest": Arm("bf16 nearest", "bfloat16", "nearest"),
    "raised": Arm("bf16 nearest, raised rate", "bfloat16", "nearest", raised_rate=True),
    "stochastic": Arm("bf16 stochastic", "bfloat16", "stochastic"),
    "held": Arm("bf16 held", "bfloat16", "held"),
    "rollouts-only": Arm(
        "bf16 stochastic, rollouts only", "bfloat16", "stochastic", trainer_rounds_to_nearest=True
    ),
    "bf16-masters": Arm("bf16 masters", "bfloat16", None),
    "fp8-own": Arm("the engine's own fp8", "bfloat16", "stochastic", engine_quantizes=True),
    "fp8-nearest": Arm("fp8 nearest", "bfloat16", "nearest", format="fp8"),
    "fp8-stochastic": Arm("fp8 stochastic", "bfloat16", "stochastic", format="fp8"),
    "fp8-held": Arm("fp8 held", "bfloat16", "held", format="fp8"),
}


class Experiment(NamedTuple):
    title: str
    plan: Plan
    arms: tuple[str, ...]


_FP8 = tuple(name for name in ARMS if name.startswith("fp8-"))
# As far as the first plan goes, in a third of the steps.
_SHORT = Plan(steps=20, evaluate_every=10, rate=3e-6, raised_rate=12e-6)

EXPERIMENTS = {
    "bf16": Experiment("bf16", Plan(), tuple(name for name in ARMS if name not in _FP8)),
    "fp8-from-fp8": Experiment("fp8, from an fp8 start", replace(_SHORT, start="fp8"), _FP8),
    "fp8-from-bf16": Experiment("fp8, from a bf16 start", _SHORT, _FP8),
    "lora": Experiment(
        "Merged LoRA", replace(_SHORT, lora_rank=8, rate=1e-4), ("nearest", "stochastic")
    ),
    "off-grid": Experiment(
        "Masters off the grid", replace(_SHORT, start="off-grid"), ("nearest", "stochastic")
    ),
    "three-tokens": Experiment(
        "Answers of three tokens",
        replace(
            _SHORT,
            task="three tokens",
            evaluate_every=4,
            held_out=24,
            prompts=8,
            matched_reward=0.25,
        ),
        ("nearest", "raised", "stochastic"),
    ),
}
