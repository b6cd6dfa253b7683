"""checkpoint-engine, with one rank beside its engine. Written against 0.4.1, and never run."""

import importlib
import os

import torch
import torch.distributed as dist

from .case import Case
from .contender import Arena, Contender
from .receivers import Receiver


def _update(receiver: Receiver, address: str) -> None:
    def load(weights: list[tuple[str, torch.Tensor]]) -> None:
        torch._foreach_copy_(
            [receiver.targets[name] for name, _ in weights], [w for _, w in weights]
        )

    context = importlib.import_module("zmq").Context.instance()
    worker = importlib.import_module("checkpoint_engine.worker")
    worker.update_weights_from_ipc(context, address, receiver.case.device.index, run=load)


class CheckpointEngine(Contender):
    """It takes a checkpoint through pinned host memory, which is part of its time."""

    @staticmethod
    def obstacle(case: Case) -> str | None:
        # Its rank 0 always takes the first GPU.
        fits = case.device == torch.device("cuda:0") and case.colocated and case.receivers == 1
        return None if fits else "it needs the trainer and a single receiver on cuda:0"

    def __init__(self, arena: Arena) -> None:
        super().__init__(arena)
        # The default would allocate 24 GiB for each update.
        os.environ.setdefault("PS_MAX_BUCKET_SIZE_GB", "0.5")
        os.environ["RANK"] = "0"  # It takes rank=0 for no rank at all.
        self._server = importlib.import_module("checkpoint_engine.ps").ParameterServer(
            world_size=1, auto_pg=False, master_addr="127.0.0.1", master_port=0
        )
        self._server.init_process_group()
        arena.stack.callback(dist.destroy_process_group)
        self._cast = {name: one.bfloat16() for name, one in self.masters.items()}

    def sync(self) -> None:
        server, receivers = self._server, self.arena.receivers
        torch._foreach_copy_(list(self._cast.values()), list(self.masters.values()))
        server.register_checkpoint("w", named_tensors=self._cast, use_shared_memory_pool=True)
        server.gather_metas("w")
        server.update("w", lambda sockets: receivers.begin(_update, sockets[0][1]))
        receivers.wait()
        server.unregister_checkpoint("w")
