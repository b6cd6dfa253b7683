"""What the trainer's optimizers say: their step, their rate and their parameters."""

from collections.abc import Iterable, Sequence

import torch
from torch.optim import Optimizer

from unstick.errors import RefusedError
from unstick.trainer.pieces import some


def unwrapped(given: Optimizer | Sequence[Optimizer]) -> list[Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    found = []
    for optimizer in optimizers or [given]:
        # Accelerate's wrapper is an Optimizer that runs no hooks of its own.
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        if not isinstance(optimizer, Optimizer):
            raise RefusedError(
                f"expected a torch.optim.Optimizer, not a {type(optimizer).__name__}; "
                "trainers with masters of their own use unstick.attach_masters"
            )
        found.append(optimizer)
    return found


def own_step(optimizers: Iterable[Optimizer]) -> int | None:
    """The largest, since a parameter with no gradient, such as an idle expert, falls behind."""
    steps: list[int] = []
    tensors: dict[torch.device, list[torch.Tensor]] = {}
    for optimizer in optimizers:
        for state in (*optimizer.state.values(), *optimizer.param_groups):
            step = state.get("step") if isinstance(state, dict) else None
            if isinstance(step, torch.Tensor):
                tensors.setdefault(step.device, []).append(step.squeeze() if step.dim() else step)
            elif step is not None:
                steps.append(int(step))
    steps += [int(torch.stack(group).max()) for group in tensors.values()]
    return max(steps, default=None)


def is_standing_still(optimizer: Optimizer) -> bool:
    return all(float(group.get("lr", 1)) == 0 for group in optimizer.param_groups)


def peak_rate(optimizers: Iterable[Optimizer]) -> float:
    """A scheduler keeps it in `initial_lr`, while `lr` may still be warming up."""
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return max(float(group.get("initial_lr") or group.get("lr") or 0) for group in groups)


def check_holds(
    optimizers: Iterable[Optimizer], parameters: Sequence[tuple[str, torch.Tensor]]
) -> None:
    held = {id(p) for one in optimizers for group in one.param_groups for p in group["params"]}
    if strangers := held - {id(parameter) for _, parameter in parameters}:
        raise RefusedError(
            f"the optimizer holds {len(strangers)} parameters that are not the model's, so its "
            "steps would not reach the served weights. Make it after wrapping the model, and "
            "load checkpoints without assign=True"
        )
    if left_out := [name for name, p in parameters if p.requires_grad and id(p) not in held]:
        raise RefusedError(
            f"no optimizer holds {some(left_out)}: freeze them, or give attach a list of all the "
            "model's optimizers"
        )
