"""Stands in for what Megatron-Core needs of CUDA and Transformer Engine. Import it first."""

import contextlib
import functools
import os
import queue

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles small functions, which is slow.

import torch
from torch.utils._device import _device_constructors


def _on_cpu(function):
    @functools.wraps(function)
    def call(*args, **kwargs):
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return call


def _type(tensor, *args, _type=torch.Tensor.type, **kwargs):
    """Megatron tells dtypes apart by CUDA's names for them."""
    found = _type(tensor, *args, **kwargs)
    return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found


def _all_to_all(*args, _call=torch.distributed.all_to_all_single, **kwargs):
    """Megatron makes lists of the sizes only if they are on a GPU."""
    listed = {k: v.tolist() if torch.is_tensor(v) else v for k, v in kwargs.items() if "sizes" in k}
    return _call(*args, **kwargs | listed)


class _Stream:
    def __init__(self, *_, **__):
        pass

    def __getattr__(self, name):
        return lambda *_: self


_device_constructors()  # `with torch.device` must know the real ones.
for _name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
    setattr(torch, _name, _on_cpu(getattr(torch, _name)))
torch.distributed.all_to_all_single = _all_to_all
torch.Tensor.type = _type
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
torch.Tensor.record_stream = lambda *_: None
torch.cuda.FloatTensor = torch.FloatTensor
torch.cuda.current_device = lambda: "cpu"
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.synchronize = lambda *_: None
torch.cuda.stream = lambda _: contextlib.nullcontext()
torch.cuda.Stream = torch.cuda.current_stream = _Stream

from megatron.core import optimizer  # noqa: E402
from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.tensor_parallel import random  # noqa: E402
from megatron.core.transformer import multi_latent_attention  # noqa: E402
from megatron.core.transformer.dot_product_attention import DotProductAttention  # noqa: E402
from megatron.core.transformer.moe import moe_utils  # noqa: E402
from megatron.core.transformer.torch_norm import WrappedTorchNorm  # noqa: E402


class FusedAdam(torch.optim.AdamW):
    """As Transformer Engine's, it counts steps in its groups and not for each parameter.

    With PyTorch's own, Megatron cannot load a checkpoint before the first step.
    """

    __setstate__ = torch.optim.Optimizer.__setstate__

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        super().__init__(params, lr, betas, eps, weight_decay)

    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            group["step"] = group.get("step", 0) + 1
            for parameter in group["params"]:
                state = self.state[parameter]
                state["step"] = torch.tensor(group["step"] - 1.0)
                for moment in ("exp_avg", "exp_avg_sq"):
                    state.setdefault(moment, torch.zeros_like(parameter))
        super().step()
        for state in self.state.values():
            del state["step"]


def _attention(self, *args, _init=DotProductAttention.__init__, **kwargs):
    """Latent attention gives it sizes that only Transformer Engine's takes."""
    _init(self, *args, **{k: v for k, v in kwargs.items() if not k.endswith("_channels")})


def _norm(_, config, hidden_size, eps, **__):
    """Experts under tensor parallelism need sequence parallelism, which Megatron's own lacks."""
    norm = torch.nn.RMSNorm(hidden_size, eps)
    norm.weight.sequence_parallel = config.sequence_parallel
    return norm


WrappedTorchNorm.__new__ = _norm
optimizer.Adam, optimizer.USING_PYTORCH_OPTIMIZER = FusedAdam, False
optimizer.distrib_optimizer.HAVE_APEX_OR_TE = optimizer.distrib_optimizer.USING_TE_OPTIMIZER = True
DotProductAttention.__init__ = _attention
moe_utils.te_general_gemm = None
RotaryEmbedding._get_cached_emb = lambda self, *args: self._get_emb_and_scale(*args[:2])
multi_latent_attention.TELinear = multi_latent_attention.QuantizedTensor = type("Absent", (), {})
# In 0.16 a checkpoint's writer starts a server, which would outlive the test.
with contextlib.suppress(ImportError):
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    filesystem_async._get_write_results_queue = queue.Queue
# There is no dropout here, and the first weights are loaded.
random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
