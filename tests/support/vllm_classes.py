"""vLLM's own model classes in this process, posing as any rank. No server, and no forward pass."""

import contextlib
import os
import sys
from unittest import mock

import torch

from support import vllm_server

os.environ.update(vllm_server.ENVIRONMENT)
sys.path += vllm_server.ENVIRONMENT["PYTHONPATH"].split(":")

import vllm.envs
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry

import support.vllm_on_cpu.worker  # noqa: F401
from support.trained import group
from unstick.engines.vllm.engine import VllmEngine

registry._run_in_subprocess = lambda inspect: inspect()  # Each would import vLLM again.


class Rank:
    """Its model is used inside `with rank.posing()`."""

    def __init__(self, folder, rank=0, size=1, *, mode="auto", **options):
        self._groups = dict.fromkeys(("_PP", "_DP", "_PCP", "_DCP"), group(0, 1))
        self._groups |= dict.fromkeys(("_TP", "_EP", "_WORLD"), group(rank, size))
        self._mode = mode
        self.config = EngineArgs(
            model=str(folder),
            dtype="bfloat16",
            tensor_parallel_size=size,
            max_model_len=128,
            enforce_eager=True,
            **options,
        ).create_engine_config()
        self.config.parallel_config.rank = rank
        with self.posing():
            self.model = get_model(vllm_config=self.config)
            self.engine = VllmEngine(self.model, self.config, torch.device("cpu"))

    @contextlib.contextmanager
    def posing(self):
        vllm.envs.disable_envs_cache()  # An engine in this process turns it on.
        with (
            mock.patch.multiple(parallel_state, **self._groups),
            mock.patch.dict(os.environ, VLLM_RELOAD_MODE=self._mode),
            set_current_vllm_config(self.config),
        ):
            yield
