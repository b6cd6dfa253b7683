"""What is run. It was fixed from a pilot of the fp32 arm, before any other arm had trained."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

SEEDS = (1, 2, 3)  # The pilot used 0.
MATCHED_REWARD = 0.7  # Where the arms' KL is compared at equal progress.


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


class Arm(NamedTuple):
    label: str
    served: Literal["float32", "float16", "bfloat16"]
    mode: Literal["nearest", "stochastic", "held", "fp16"] | None
    """None if nothing is rounded: the masters have the served type."""
    trainer_rounds_to_nearest: bool = False
    raised_rate: bool = False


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
}
