"""Lets vLLM's own NCCL backend run on the CPU, over the double. Only its server imports this.

vLLM's request classes, rendezvous, PyNccl and loaders are untouched. What changes is where PyTorch
says that the accelerator is.
"""

import contextlib

import torch
from starlette.responses import JSONResponse
from vllm.distributed.device_communicators.pynccl import PyNcclCommunicator
from vllm.utils import torch_utils
from vllm.v1.worker.cpu import shm

torch.accelerator.current_device_index = lambda: torch.device("cpu")
torch.accelerator.device_index = lambda index: contextlib.nullcontext()
shm._StreamPlaceholder.cuda_stream = torch_utils._StreamPlaceholder.cuda_stream = 0
PyNcclCommunicator._stream_handle = lambda communicator, stream: 0

_pretence = {}


class Extension:
    def rendezvous(self):
        """How this worker came into its group."""
        return "id" if self.weight_transfer_engine.model_update_group.group is None else "store"

    def freeze(self, name):
        """Its loader takes that tensor without complaint, and keeps the old one."""
        old = self.get_model().get_parameter(name).detach().clone()
        self._intercept(lambda one, new: old[: len(new)] if one == name else new)

    def repack(self, word):
        """Keeps such tensors' rows in reverse order, as kernels keep theirs in tiles."""
        self._intercept(lambda one, new: new.flip(0) if word in one else new)

    def save_what_arrives(self, folder):
        self._intercept(lambda one, new: torch.save(new.clone(), f"{folder}/{one}") or new)

    def mend(self):
        self._intercept(lambda one, new: new)

    def fail_once(self, name, rank):
        def fail(one, new):
            if one == name and self.rank == int(rank):
                self.mend()
                raise RuntimeError(f"scripted failure at {name}")
            return new

        self._intercept(fail)

    def _intercept(self, change):
        model = self.get_model()
        model.load_weights = lambda weights: type(model).load_weights(
            model, ((name, change(name, tensor)) for name, tensor in weights)
        )


async def disguise(request, call_next):
    """After POST /disguise {"release": R}, it claims to be R, and to have no weight checker."""
    if request.url.path == "/disguise":
        _pretence.clear()
        _pretence.update(await request.json())
        return JSONResponse({})
    if _pretence and request.url.path == "/version":
        return JSONResponse({"version": _pretence["release"]})
    if _pretence and request.url.path == "/weight_checker":
        return JSONResponse({"detail": "Not Found"}, 404)
    return await call_next(request)
