"""SGLang's own model classes in this process, posing as any rank. No server or forward pass."""

import contextlib
import types
from unittest import mock

import torch

import support.sglang_on_cpu  # noqa: F401

# isort: split
from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.configs.update_config import adjust_config_with_unaligned_cpu_tp
from sglang.srt.layers.quantization import fp8
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.model_loader import get_model
from sglang.srt.server_args import ServerArgs

from support.trained import group
from unstick.engines.sglang import _Sglang

# The stand-ins make PyTorch look for a GPU at each step of the tests' own trainer.
torch.optim.Optimizer._accelerator_graph_capture_health_check = lambda optimizer: None
fp8._is_cpu = False  # It then prepares fp8 layers as for Triton, and does not ask for AMX.


class Rank:
    """Its model is used inside `with rank.posing()`."""

    def __init__(self, folder, rank=0, size=1, **options):
        self._rank = rank
        self._arguments = ServerArgs(
            model_path=str(folder),
            device="cpu",
            dtype="bfloat16",
            attention_backend="triton",  # It is only named, and gpt-oss takes no plainer one.
            disable_radix_cache=True,
            tp_size=size,
            context_length=128,
            **options,
        )
        with self.posing():
            config = ModelConfig.from_server_args(self._arguments)
            config = adjust_config_with_unaligned_cpu_tp(config, LoadConfig(), size)
            self.model = get_model(
                model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu")
            )
            self.updater = WeightUpdater(
                tp_rank=rank,
                device="cpu",
                gpu_id=0,
                model_config=config,
                custom_weight_loaders={},
                get_model=lambda: self.model,
                update_model_fields=None,
                recapture_cuda_graph=None,
                get_model_runner=None,
            )
            runner = types.SimpleNamespace(weight_updater=self.updater)
            self.engine = _Sglang(
                types.SimpleNamespace(tp_worker=types.SimpleNamespace(model_runner=runner))
            )

    @contextlib.contextmanager
    def posing(self):
        parallel = runtime_context.get_parallel()
        parallel.clear_stamp()
        runtime_context.publish(
            self._arguments, role="test", ranks=runtime_context.SpawnRanks(world_rank=self._rank)
        )
        groups = {
            f"{kind}_group": group(
                getattr(parallel, f"{kind}_rank"), getattr(parallel, f"{kind}_size")
            )
            for kind in ("tp", "pp", "attn_tp", "attn_cp", "moe_tp", "moe_ep")
        }
        with (
            parallel.override(**groups),
            mock.patch.object(torch.cuda, "current_device", return_value="cpu"),
        ):
            yield
