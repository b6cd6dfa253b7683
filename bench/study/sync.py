"""How each arm's weights get from its trainer, through a sidecar, to its rollout model."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

import unstick

from . import engine
from .plan import Arm

_PATIENCE = 600.0  # A busy machine should slow a run, not end it.


def executable() -> str:
    return shutil.which("unstick") or str(Path(sys.executable).with_name("unstick"))


@contextlib.contextmanager
def _sidecar() -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        address = f"unix:{folder}/s"
        command = [executable(), "serve", "--device", "cpu", "--listen", address]
        command += ["--state-dir", folder, "--exit-with", str(os.getpid())]
        environment = os.environ | {"SPDLOG_LEVEL": "err"}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            try:
                if not (process.stdout and process.stdout.readline()):
                    raise RuntimeError("unstick serve did not start")
                yield address
            finally:
                process.terminate()


@contextlib.contextmanager
def connected(
    arm: Arm, seed: int, trainer: nn.Module, optimizer: torch.optim.Optimizer, rollout: nn.Module
) -> Iterator[Callable[[int], None]]:
    """Yields a function that brings `rollout` to the trainer's step."""
    with contextlib.ExitStack() as stack:
        address = stack.enter_context(_sidecar())
        publisher = None
        if arm.mode is None or arm.trainer_rounds_to_nearest:
            keep = ["*"] if arm.served == "float32" else None
            publisher = stack.enter_context(
                unstick.Publisher(address, seed=seed, mode=arm.mode, keep=keep, timeout=_PATIENCE)
            )
        else:
            bridge = unstick.attach(
                trainer,
                optimizer,
                address=address,
                seed=seed,
                mode=arm.mode,
                format=arm.format,
                lora="merged" if hasattr(trainer, "peft_config") else None,
                timeout=_PATIENCE,
            )
            stack.enter_context(bridge).publish()
        if arm.trainer_rounds_to_nearest:
            # A run that publishes nothing: only the usual cast for the trainer's own passes.
            cast = unstick.attach(
                trainer, optimizer, address=address, run="cast", mode="nearest", publish_every=None
            )
            stack.enter_context(cast)
        subscriber = stack.enter_context(
            unstick.Subscriber(address, name="rollout", lease=_PATIENCE, timeout=_PATIENCE)
        )
        subscriber._keeps_what_it_loads = arm.format != "fp8" and not arm.engine_quantizes

        def sync(step: int) -> None:
            if publisher is not None:
                publisher.publish(trainer.state_dict(), step)
            if arm.format == "fp8":
                version = engine.load_fp8(subscriber, rollout)
            else:
                version = subscriber.load_into(dict(rollout.named_parameters()))
            for weight in engine.linear_weights(rollout).values() if arm.engine_quantizes else ():
                engine.quantize(weight)
            if version.step != step:
                raise RuntimeError(f"the rollout model got step {version.step}, not {step}")

        yield sync
