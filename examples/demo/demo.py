"""The main job, end to end, on a CPU: a sidecar, two trainer ranks and two engines."""

import argparse
import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.managers import BaseManager
from operator import methodcaller
from pathlib import Path
from typing import Any

import unstick
from engine import Engine
from model_source import find_model
from trainer import Movement, TrainerRank

EXECUTABLE = Path(__file__).parents[2] / "build/bin/unstick"
QUESTION = "What is the capital of France?"


class Process(BaseManager):
    """Keeps one object in a process of its own."""


Process.register("TrainerRank", TrainerRank)
Process.register("Engine", Engine)


@contextlib.contextmanager
def sidecar(directory: Path) -> Iterator[str]:
    address = f"unix:{directory}/sidecar.sock"
    command = [str(EXECUTABLE), "serve", "--listen", address, "--state-dir", str(directory)]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as process,
    ):
        try:
            if not process.stdout or not process.stdout.readline():
                sys.exit((directory / "log").read_text())
            yield address
        finally:
            process.terminate()


def run_steps(address: str, ranks: list[Any], engines: list[Any], steps: int) -> None:
    print(
        f"{'':13}{'checksum of the weights held by':^32}   {'weights moved':^17}   update delivered"
    )
    print("step version  engine-0   engine-1    trainer    Unstick  nearest   Unstick  nearest")
    with ThreadPoolExecutor() as pool, unstick.Client(address) as client:
        for step in range(steps + 1):
            version = max(pool.map(methodcaller("step", step), ranks))
            sums = list(pool.map(lambda engine: engine.load(), engines))
            sums.append(sum(pool.map(lambda rank: rank.load(), ranks)) % 2**128)
            holders = client.status().subscribers
            verified = [s.held == version and s.verification == "read-back" for s in holders]
            if len(set(sums)) != 1 or verified != [True] * 4:
                sys.exit(f"The holders of version {version} differ: {sums}, {holders}")
            moved = Movement.total(pool.map(lambda rank: rank.movement(), ranks))
            held = "   ".join(f"{value:032x}"[-8:] for value in sums)
            print(f"{step:4} {version:7}  {held}    {moved}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="name or folder"
    )
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-6, help="the size of each update")
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        folder = find_model(arguments.model, directory / "generated")
        address = stack.enter_context(sidecar(directory))
        print("Starting a sidecar, two trainer ranks and two engines.", flush=True)
        context = multiprocessing.get_context("spawn")
        processes: list[Any] = [stack.enter_context(Process(ctx=context)) for _ in range(4)]
        with ThreadPoolExecutor() as pool:
            starting = [
                *(
                    pool.submit(processes[r].TrainerRank, address, folder, r, 2, arguments.lr)
                    for r in (0, 1)
                ),
                *(
                    pool.submit(processes[2 + e].Engine, address, folder, f"engine-{e}")
                    for e in (0, 1)
                ),
            ]
        members = [member.result() for member in starting]
        ranks, engines = members[:2], members[2:]

        print(f"Each step moves every fp32 master by about {arguments.lr:g}, as RL does.")
        print("The updates are made up; the rounding, delivery and checks are real.\n")
        run_steps(address, ranks, engines, arguments.steps)
        print(
            "\nBoth pairs of columns count from step 0. 'Update delivered' is the share of the\n"
            "masters' movement that shows in the bf16 weights.\n\n$ unstick status",
            flush=True,
        )
        subprocess.run([EXECUTABLE, "status", "--address", address], check=True)
        for number, engine in enumerate(engines):
            if (answer := engine.answer(QUESTION)) is not None:
                print(f"\nengine-{number}, asked {QUESTION!r}: {answer!r}", end="")
        print("\nBoth engines and the trainer were verified on the same bits at every step.")


if __name__ == "__main__":
    main()
