"""What attach and observe add to an FSDP2 training step of SmolLM2-135M's shape."""

import argparse
import ctypes
import gc
import os
import runpy
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import unstick

RANKS = 2
ROW = 128  # Attention is emulated too, so longer rows would pad the step.
TIME_TARGET = 0.03
OBSERVE_TARGET = 0.01
ALLOWANCE = 16 << 20  # For gRPC, threads and Python objects.
MIB = 1 << 20

# With emulated bf16 products a step would be several times longer, and flatter the result.
multiply_in_fp32 = runpy.run_path(str(Path(__file__).parents[1] / "examples/grpo/policy.py"))[
    "multiply_in_fp32"
]


class Times(NamedTuple):
    whole: float
    update: float
    """From the optimizer's step until the next forward pass has its weights."""


class Trainer:
    def __init__(self, layers: int, words: int) -> None:
        config = transformers.LlamaConfig(
            vocab_size=words,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=layers,
            num_attention_heads=9,
            num_key_value_heads=3,
            tie_word_embeddings=True,
        )
        torch.manual_seed(0)
        self.model = transformers.LlamaForCausalLM(config)
        multiply_in_fp32(self.model)
        mesh = init_device_mesh("cpu", (RANKS,))
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-6)
        self.model.model.register_forward_pre_hook(self._note_start)
        self._forward_began = 0.0

    def _note_start(self, *_: object) -> None:
        self._forward_began = time.perf_counter()

    def step(self, tokens: int) -> Times:
        """Updates with the last gradients and then makes the next, so no work is left pending."""
        inputs = torch.randint(self.model.config.vocab_size, (-(-tokens // ROW), min(tokens, ROW)))
        dist.barrier()
        start = time.perf_counter()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.model(inputs, labels=inputs, use_cache=False).loss.backward()
        dist.barrier()
        return Times(time.perf_counter() - start, self._forward_began - start)

    def warm_up(self) -> None:
        for _ in range(3):
            self.step(8)


def resident(field: str) -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def report_time(rounds: list[tuple[Times, Times]]) -> bool:
    median = statistics.median
    print(f"{'median seconds':34}{'plain':>8}{'attached':>10}")
    for label, at in (("whole step", 0), ("optimizer step to next forward", 1)):
        plain, attached = (median(pair[side][at] for pair in rounds) for side in (0, 1))
        print(f"{label:34}{plain:8.3f}{attached:10.3f}")
    wholes = [attached.whole / plain.whole for plain, attached in rounds]
    print(f"whole steps, attached over plain: {min(wholes):.3f} to {max(wholes):.3f}")
    # Whole steps vary by more than the target, and all of attach's work is in this part.
    added = [(attached.update - plain.update) / plain.whole for plain, attached in rounds]
    met = median(added) < TIME_TARGET
    print(
        f"time added: {median(added):.2%} of a step ({min(added):.2%} to {max(added):.2%}), "
        f"target {TIME_TARGET:.0%}: {verdict(met)}"
    )
    return met


def observing_seconds(trainer: Trainer) -> float:
    """All that observe does for a step, with what would otherwise go on beside the next."""
    stepped, seconds = [], []

    def note(*_: object) -> None:
        dist.barrier()
        stepped.append(time.perf_counter())

    trainer.optimizer.register_step_post_hook(note)
    with unstick.observe(trainer.model, trainer.optimizer) as watcher:
        for _ in range(9):
            trainer.optimizer.step()
            watcher.stats()
            seconds.append(time.perf_counter() - stepped[-1])
    return statistics.median(seconds)


def report_observing(seconds: float, rounds: list[tuple[Times, Times]]) -> bool:
    share = seconds / statistics.median(plain.whole for plain, _ in rounds)
    print(
        f"observe: {1000 * seconds:.0f} ms until the figures are there, {share:.2%} of a step, "
        f"target {OBSERVE_TARGET:.0%}: {verdict(share < OBSERVE_TARGET)}"
    )
    return share < OBSERVE_TARGET


def report_memory(private: int, shared: int, copy: int) -> bool:
    print(f"the sidecar's buffers that rank 0 has mapped: {shared / MIB:.1f} MiB")
    met = private <= copy + ALLOWANCE
    print(
        f"memory added to rank 0: {private / MIB:.1f} MiB, {private / copy:.2f} bf16 copies of "
        f"its shards, bound {(copy + ALLOWANCE) / MIB:.1f} MiB: {verdict(met)}"
    )
    return met


def measure(rank: int, store: str, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    plain, attached = (Trainer(arguments.layers, arguments.words) for _ in range(2))
    plain.warm_up()
    attached.warm_up()
    before = resident("RssAnon"), resident("RssShmem")
    with unstick.attach(attached.model, attached.optimizer):
        attached.warm_up()
        private, shared = resident("RssAnon") - before[0], resident("RssShmem") - before[1]
        # Masters that are read in place have only moved from the one kind of memory to the other.
        masters = [parameter.to_local() for parameter in attached.model.parameters()]
        moved = sum(one.nbytes for one in masters if not one.untyped_storage().resizable())
        private, shared = private + moved, shared - moved
        rounds = []
        for number in range(arguments.rounds):
            order = (plain, attached) if number % 2 else (attached, plain)
            times = {trainer: trainer.step(arguments.tokens // RANKS) for trainer in order}
            rounds.append((times[plain], times[attached]))
            if rank == 0:
                print(f"round {number + 1} of {arguments.rounds} is done", file=sys.stderr)
    observing = observing_seconds(plain)
    dist.destroy_process_group()
    if rank == 0:
        copy = 2 * sum(p.to_local().numel() for p in attached.model.parameters())
        met = [report_time(rounds), report_memory(private, shared, copy)]
        met.append(report_observing(observing, rounds))
        if all(met):
            Path(f"{store}.met").touch()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--words", type=int, default=49152, help="the size of the vocabulary")
    parser.add_argument("--tokens", type=int, default=2048, help="in a step, over both ranks")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{RANKS} FSDP2 ranks, {arguments.tokens} tokens a step, each one published", flush=True)
    os.environ.pop("UNSTICK_ADDRESS", None)
    with tempfile.TemporaryDirectory() as folder:
        # Forked, as the imports are slow and nothing has started a thread yet.
        torch.multiprocessing.start_processes(  # type: ignore[attr-defined,no-untyped-call]
            measure, (f"{folder}/store", arguments), RANKS, start_method="fork"
        )
        return 0 if Path(folder, "store.met").exists() else 1


if __name__ == "__main__":
    sys.exit(main())
