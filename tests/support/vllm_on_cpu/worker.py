"""vLLM's CPU worker, with sleep, and with faults that tests set through /collective_rpc."""

import os
import time
import types

import torch
import vllm
from vllm.lora.ops.torch_ops import lora_ops
from vllm.model_executor.layers import utils
from vllm.v1.worker.cpu_worker import CPUWorker

from support.vllm_on_cpu import kernels

if not vllm.__version__.startswith("0.35."):
    import support.vllm_on_cpu.fp8  # noqa: F401

torch.ops._C.init_cpu_memory_env = lambda nodes: None
utils.dispatch_cpu_unquantized_gemm = lambda layer, remove_weight: setattr(
    layer, "cpu_linear", kernels.linear
)
lora_ops.torch = types.SimpleNamespace(**vars(torch) | {"einsum": kernels.einsum})


class HostWorker(CPUWorker):
    _delay, _slow_steps = 0.0, 0

    def execute_model(self, scheduler_output):
        if self._delay:
            self._slow_steps += 1
            time.sleep(self._delay)
        return super().execute_model(scheduler_output)

    def slow_down(self, seconds):
        self._delay, self._slow_steps = float(seconds), 0

    def count_slow_steps(self):
        return {"steps": self._slow_steps}

    def sleep(self, level=1):
        if level == 2:
            for parameter in self.get_model().parameters():
                parameter.data.zero_()

    def wake_up(self, tags=None):
        pass

    def flip_bit(self, name, index, rank="0"):
        """The lowest of one element of a parameter."""
        if self.rank == int(rank):
            self.get_model().get_parameter(name).data.view(torch.int16).view(-1)[int(index)] ^= 1

    def newest_adapter_slot(self):
        """Of the adapter that was used last."""
        manager = self.get_model().lora_manager
        return {"slot": manager.lora_index_to_id.index(list(manager._active_adapters.order)[-1])}

    def flip_adapter_bit(self, module, rank="0"):
        """In the last row of that adapter's B."""
        if self.rank == int(rank):
            stacked = self.get_model().get_submodule(module).lora_b_stacked[0]
            stacked.view(torch.int16)[self.newest_adapter_slot()["slot"], 0, -1, 0] ^= 1

    def negate_buffer(self, name):
        self.get_model().get_buffer(name).neg_()

    def break_loading(self, how, name="", rank="0"):
        """On one rank, `name` is dropped ("ignore"), raises ("fail") or kills it ("die")."""
        model = self.get_model()
        sound = vars(self).setdefault("_sound_loader", model.load_weights)

        def sabotage(weights):
            for one, tensor in weights:
                if one != name or tensor.is_meta:
                    yield one, tensor
                elif how == "fail":
                    raise RuntimeError(f"scripted failure at {name}")
                elif how == "die":
                    os._exit(1)

        broken = how != "mend" and self.rank == int(rank)
        model.load_weights = (lambda weights: sound(sabotage(weights))) if broken else sound
