"""Importing this lets SGLang's own server run on its own CPU platform.

It stands in for two compiled packages, and no installed file is edited. On a CPU without AMX,
SGLang computes with plain PyTorch.
"""

import contextlib
import gc
import importlib.machinery
import importlib.util
import os
import sys
import types
from pathlib import Path

import torch

_MODELS = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
_FAMILIES = """llama qwen3 qwen3_moe qwen3_next mixtral deepseek_v2 glm4_moe gpt_oss
gemma3_mm qwen2_5_vl qwen3_vl_moe"""
_NEEDED = set(_FAMILIES.split())

os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_OFFLINE="1",
    SGLANG_CPU_OMP_THREADS_BIND="0|0",
    # Otherwise it imports some hundreds.
    SGLANG_DISABLED_MODEL_ARCHS=",".join({f.stem for f in _MODELS.glob("*.py")} - _NEEDED),
    SGLANG_NCCL_SO_PATH=os.devnull,  # Like a CPU build of PyTorch, with no NCCL to find.
    SGLANG_USE_CPU_ENGINE="1",
    TORCH_COMPILE_DISABLE="1",
)
torch.set_num_threads(1)


class Kernels(types.ModuleType):
    """Any kernel can be imported, and says that it is missing if it is called."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)

        def missing(*args, **kwargs):
            raise NotImplementedError(f"{self.__name__}.{name} has no stand-in")

        return missing


class MemorySaver:
    """Released weights come back as zeros."""

    enabled = True

    def region(self, **options):
        return contextlib.nullcontext()

    disable = region

    def pause(self, tag):
        if tag == "weights":
            gc.unfreeze()
            for value in gc.get_objects():
                if issubclass(type(value), torch.nn.Parameter):
                    value.data.zero_()

    def resume(self, tag):
        pass


def _provide(module, **members):
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
    vars(module).update(members)
    sys.modules[module.__name__] = module


_provide(Kernels("sgl_kernel"), __path__=[])
_provide(
    types.ModuleType("torch_memory_saver"),
    torch_memory_saver=MemorySaver(),
    configure_subprocess=contextlib.nullcontext,
)

for _module in ("entrypoints.http_server", *(f"models.{name}" for name in _NEEDED)):
    importlib.import_module(f"sglang.srt.{_module}")
importlib.import_module("support.sglang_faults")
importlib.import_module("support.sglang_nccl")
# SGLang asks this for its device, and a CUDA build of PyTorch names CUDA even with no GPU.
torch.get_device_module = lambda device=None: torch.cpu


def _unpinned(create):
    return lambda *args, pin_memory=False, **options: create(*args, **options)


# Its code for adapters pins memory on any device, which takes a GPU's driver.
torch.tensor, torch.zeros = _unpinned(torch.tensor), _unpinned(torch.zeros)
torch.Tensor.pin_memory = lambda tensor: tensor
