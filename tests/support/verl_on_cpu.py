"""What verl needs in order to run with no GPU: a platform and a rollout.

verl imports it through VERL_USE_EXTERNAL_MODULES, and selects it by VERL_PLATFORM=host.
"""

import importlib
import os
from unittest import mock

import ray
import torch
from torch.distributed.fsdp import _init_utils
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def _join(*, rank, world_size, **_):
    """verl would name the CPU's back end twice. A store on TCP would look its clients up in DNS."""
    store = f"file://{os.environ['UNSTICK_TEST_RECEIVED']}/store-{os.environ['MASTER_PORT']}"
    torch.distributed.distributed_c10d.init_process_group("gloo", store, None, world_size, rank)


if "UNSTICK_TEST_RECEIVED" in os.environ:
    from verl.workers.rollout import base, replica

    torch.distributed.init_process_group = _join
    base._ROLLOUT_REGISTRY["stand_in", "async"] = "support.verl_on_ray.Adapter"
    replica.RolloutReplicaRegistry.register(
        "stand_in", lambda: importlib.import_module("support.verl_on_ray").Replica
    )
else:
    ray.init = mock.Mock(side_effect=AssertionError("only test_trainers.py may start a cluster"))
# FSDP1 refuses to broadcast its first weights from a CPU, though Gloo can.
_init_utils._check_module_states_for_sync_module_states = lambda states: None


class _Device:
    """torch.cpu, for which every statistic of an allocator is 0."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(torch.cpu, name, lambda *args, **kwargs: 0)

    def mem_get_info(self):
        return 0, 0

    def get_device_name(self):
        return "CPU"


class _Index(str):
    """verl uses a GPU's index both as a device and in f"{name}:{index}"."""

    def __format__(self, spec):
        return "0"


@PlatformRegistry.register(platform="host")
class Host(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "host"
    device_module = _Device()

    def is_available(self):
        return True

    def current_device(self):
        return _Index("cpu")

    def communication_backend_name(self):
        return "gloo"

    def set_allocator_settings(self, settings):
        pass


class Rollout:
    """Stands where the adapter of vLLM or SGLang would."""

    def __init__(self, *args, **kwargs):
        self.weights = {}

    async def resume(self, tags):
        pass

    async def update_weights(self, weights, **_):
        from verl.workers.rollout.utils import ensure_async_iterator

        self.weights = {name: tensor async for name, tensor in ensure_async_iterator(weights)}
