"""GRPO with FSDP2 and a separate rollout process: a small one of its own, or a vLLM server.

torchrun --standalone --nproc-per-node 2 examples/grpo/train.py [--vllm http://127.0.0.1:8000]

With --rollouts, it samples from rollout_server.py on other hosts instead.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import unstick
from policy import load_model, log_probabilities
from report import Report
from rollout import Engine, start_engine
from rollout_hosts import RolloutHosts
from task import Group
from vllm_rollout import VllmServer


def grpo_loss(
    model: torch.nn.Module, group: Group, device: torch.device, bridge: unstick.Bridge
) -> torch.Tensor:
    """Of this rank's share of a group. One update for each rollout needs no clipping."""
    advantages = (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-4)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    tokens, mask = group.tokens[mine].to(device), group.mask[mine].to(device)
    scores = log_probabilities(model, tokens, completion=mask.shape[1])
    bridge.report_mismatch(scores, group.log_probs[mine], mask=mask, rollout_version=group.version)
    return -(advantages[mine].to(device) * (scores * mask).sum(1) / mask.sum(1)).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-6)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--vllm", metavar="URL", help="a server of the same model, to sample from")
    source.add_argument("--rollouts", nargs="+", metavar="URL", help="of each rollout_server.py")
    arguments = parser.parse_args()
    engines = len(arguments.rollouts) if arguments.rollouts else 1

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    engine: Engine | RolloutHosts | VllmServer | None = None
    if dist.get_rank() == 0 and arguments.vllm:
        engine = VllmServer(arguments.vllm, arguments.model)
    elif dist.get_rank() == 0 and arguments.rollouts:
        engine = RolloutHosts(arguments.rollouts)
    elif dist.get_rank() == 0:
        engine = start_engine(arguments.model, device)

    model = load_model(arguments.model, torch.float32, device)
    for module in (*model.model.layers, model):
        fully_shard(
            module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        )
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr, weight_decay=0)

    with unstick.attach(model, optimizer) as bridge:
        if engine is not None:
            engine.follow(bridge.address)
        report = Report(model, engine, bridge)
        for step in range(arguments.steps):
            bridge.wait_for_engines(engines)
            group = [engine.sample(step, 4 * dist.get_world_size()) if engine else None]
            dist.broadcast_object_list(group)
            assert group[0] is not None
            report.add_row(float(group[0].rewards.mean()))

            grpo_loss(model, group[0], device, bridge).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()

        bridge.wait_for_engines(engines)
        report.finish()
        if engine is not None:
            engine.stop()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
