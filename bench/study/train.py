"""One run: one arm with one seed. The study starts each in a process of its own."""

import json
import platform
import sys
import time
import warnings
from pathlib import Path

import torch
import transformers

import unstick

from . import grpo, store
from .measures import Evaluator, k3
from .plan import ARMS, Plan
from .policy import load_model, log_probabilities
from .start import trainer_for
from .sync import connected
from .task import problems_of


def _machine() -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    return {
        "cpu": names[0] if names else platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


def train(plan: Plan, name: str, seed: int) -> store.Run:
    arm = ARMS[name]
    served = getattr(torch, arm.served)
    training, held_out, unrelated = problems_of(plan)
    # Two attention kernels, as an engine and a trainer have. With one, equal weights would give
    # a mismatch of exactly zero, which no real pair reaches.
    rollout = load_model(plan.model, served, "eager").requires_grad_(False)
    trainer = trainer_for(plan, torch.float32 if arm.mode else served, seed)
    for parameter in rollout.parameters():
        parameter.zero_()  # Whatever it answers has come through the sidecar.
    # To Adam, scaling epsilon with the loss is the same as unscaling the gradients.
    scale = plan.fp16_loss_scale if served == torch.float16 else 1.0
    rate = plan.raised_rate if arm.raised_rate else plan.rate
    trained = [parameter for parameter in trainer.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=rate, eps=1e-8 * scale, weight_decay=0, fused=True)
    generator = torch.Generator().manual_seed(seed)

    run = store.Run(plan, name, seed, _machine(), steps=[], evaluations=[])
    with connected(arm, seed, trainer, optimizer, rollout) as sync:
        sync(0)
        evaluator = Evaluator(trainer, rollout, held_out, unrelated)
        run.evaluations.append({"step": 0, **evaluator.evaluate(at_start=True)})
        for step in range(1, plan.steps + 1):
            problems = training.draw(plan.prompts, generator)
            offered = log_probabilities(rollout, problems)
            tokens = grpo.sample(offered, plan.group, generator)
            rewards, said = grpo.judge(tokens, problems.answers)
            scores = (log_probabilities(trainer, problems).gather(2, tokens) * said).sum(1)
            torch.autograd.backward(grpo.loss(scores, rewards) * scale)
            optimizer.step()
            optimizer.zero_grad()
            sync(step)

            mismatch = k3(scores, (offered.gather(2, tokens) * said).sum(1))
            run.steps.append({"step": step, "reward": float(rewards.mean()), "k3": mismatch})
            if step % plan.evaluate_every == 0 or step == plan.steps:
                run.evaluations.append({"step": step, **evaluator.evaluate()})
    return run


def main(folder: str, plan: str, name: str, seed: str) -> None:
    # A step that went round the sidecar would not be a test of it.
    warnings.simplefilter("error", unstick.UnstickWarning)
    warnings.filterwarnings("ignore", ".*no multiple of 128")  # No real engine loads it.
    if ARMS[name].mode is None:
        warnings.filterwarnings("ignore", ".*nothing is rounded")
    torch.set_num_threads(1)
    began = time.monotonic()
    run = train(Plan(**json.loads(plan)), name, int(seed))
    store.write(Path(folder), run)
    first, last = (run.evaluations[at]["reward"] for at in (0, -1))
    seconds = time.monotonic() - began
    which = f"{Path(folder).name}: {name}, seed {seed}"
    print(f"{which}: reward {first:.3f} to {last:.3f}, in {seconds:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
