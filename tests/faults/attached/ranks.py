"""A rank whose masters are the workload's, so that the contract says what it must compute with."""

import datetime
import os
import warnings

import torch
import torch._dynamo  # Before the fork, as each launch would import it.
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import unstick.trainer
from faults import workload

RANKS = 2


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name, shape in workload.SHAPES.items():
            if name in workload.KEPT:
                self.register_buffer(name, torch.zeros(shape))
            else:
                self.register_parameter(name, torch.nn.Parameter(torch.zeros(shape)))

    def forward(self):
        weights = [getattr(self, name) for name in workload.SHAPES]
        self.bits = workload.fingerprint(
            one.detach().clone().view(torch.uint8).numpy() for one in weights
        )
        return sum(one.float().sum() for one in weights)


class Scripted(torch.optim.Optimizer):
    def __init__(self, model, step):
        super().__init__(model.parameters(), {"lr": 1e-5})
        self._model = model
        self._go_to(step)

    def step(self):
        self._go_to(self.count + 1)

    @torch.no_grad()
    def _go_to(self, step):
        self.count = step
        for name, values in workload.masters(0, step).items():
            tensor, whole = getattr(self._model, name), torch.from_numpy(values)
            if name in workload.KEPT:
                tensor.copy_(whole)
            else:
                tensor.to_local().copy_(whole.chunk(RANKS)[dist.get_rank()])


def train(note, address, store, rank, first_step, pause):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", unstick.UnstickWarning)  # Of each outage.
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), RANKS, rank)
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    model = fully_shard(Model(), mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = Scripted(model, first_step)
    options = {"address": address, "seed": workload.SEED, "timeout": workload.TIMEOUT}
    bridge = unstick.attach(model, optimizer, step=lambda: optimizer.count, **options)
    while True:
        model().backward()
        version = bridge.forward_version
        record = {"version": version, "digest": version and version.digest}
        note("forward", step=optimizer.count, bits=model.bits, **record)
        optimizer.step()
        optimizer.zero_grad()
        pause.take()
