"""Finds the memory behind PyTorch tensors, NumPy arrays and CUDA arrays, without copying it."""

import functools
import math
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from unstick._native import HOST, gpu_of
from unstick.errors import RefusedError, UnstickError
from unstick.v1 import model_pb2

if TYPE_CHECKING:
    import torch

DTYPE_NAMES = {
    number: name.removeprefix("DTYPE_").lower() for name, number in model_pb2.Dtype.items()
}
_DTYPES = {name: number for number, name in DTYPE_NAMES.items()}


class Memory(NamedTuple):
    address: int
    dtype: "model_pb2.Dtype.ValueType"
    element_size: int
    elements: int
    extents: tuple[int, ...]
    strides: tuple[int, ...] | None  # In bytes. None if the elements are packed.
    gpu: int = HOST
    stream: int | None = 0  # None stands for PyTorch's current one.


def memory_of(name: str, data: object, *, may_be_meta: bool = False) -> Memory:
    # PyTorch is optional, and if nobody has imported it, this is not a tensor.
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(data, torch.Tensor):
            memory = _of_meta(data) if may_be_meta and data.is_meta else _of_tensor(data)
        elif isinstance(data, np.ndarray):
            memory = _of_array(data)
        elif (interface := getattr(data, "__cuda_array_interface__", None)) is not None:
            memory = _of_cuda_array(interface)
        else:
            raise RefusedError(f"is a {type(data).__name__}, not a PyTorch tensor or NumPy array")
    except RefusedError as problem:
        raise RefusedError(f"tensor {name!r} {problem}") from None
    return memory


def check_writable(name: str, data: Any, memory: Memory) -> None:  # noqa: ANN401
    if memory.stream is not None and (
        not data.flags.writeable
        if isinstance(data, np.ndarray)
        else data.__cuda_array_interface__["data"][1]
    ):
        raise RefusedError(f"tensor {name!r} is read-only")
    if memory.strides is not None and _is_expanded(memory):
        raise RefusedError(f"tensor {name!r} is an expanded view, whose elements share memory")


def current_stream(gpu: int) -> int:
    return int(sys.modules["torch"].cuda.current_stream(gpu).cuda_stream)


def current_gpu() -> int:
    """PyTorch's, if this process uses one."""
    torch = sys.modules.get("torch")
    return HOST if torch is None or not torch.cuda.is_initialized() else torch.cuda.current_device()


def mark_written(torch_tensors: list[object]) -> None:
    """Tells autograd, as any in-place operation does."""
    if torch_tensors:
        sys.modules["torch"].autograd.graph.increment_version(torch_tensors)


def _is_expanded(memory: Memory) -> bool:
    pairs = zip(memory.extents, memory.strides or (), strict=True)
    return any(extent > 1 and stride == 0 for extent, stride in pairs)


def _dtype(name: str) -> "model_pb2.Dtype.ValueType":
    if name not in _DTYPES:
        raise RefusedError(f"has dtype {name}, which is not supported")
    return _DTYPES[name]


@functools.cache
def dtype_number(dtype: "torch.dtype") -> "model_pb2.Dtype.ValueType":
    return _dtype(str(dtype).removeprefix("torch."))


def _of_meta(tensor: "torch.Tensor") -> Memory:
    """Its address is never followed, and only tells it from the others."""
    dtype, size = dtype_number(tensor.dtype), tensor.element_size()
    return Memory(id(tensor), dtype, size, tensor.numel(), tuple(tensor.shape), None)


def _of_tensor(tensor: "torch.Tensor") -> Memory:
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise RefusedError(
            f"is a {type(tensor).__name__}, which has no plain memory: "
            "pass its local tensor in an unstick.Shard"
        )
    if torch.nn.parameter.is_lazy(tensor):
        raise RefusedError("is a lazy parameter that has not been initialized")
    if not tensor.is_cpu and not tensor.is_cuda:
        raise RefusedError(f"is on {tensor.device}, not in host memory or on a CUDA device")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise RefusedError("is sparse or nested, not dense")
    if tensor.is_conj() or tensor.is_neg():
        raise RefusedError("is a lazily conjugated or negated view: resolve it first")
    dtype = dtype_number(tensor.dtype)
    count, size = tensor.numel(), tensor.element_size()
    if count and not tensor.untyped_storage().nbytes():
        raise RefusedError("has had its storage freed")
    strides = None if tensor.is_contiguous() else tuple(size * s for s in tensor.stride())
    gpu = tensor.get_device() if count and tensor.is_cuda else HOST
    return Memory(tensor.data_ptr(), dtype, size, count, tuple(tensor.shape), strides, gpu, None)


def _of_array(array: np.ndarray[Any, Any]) -> Memory:
    if isinstance(array, np.ma.MaskedArray):
        raise RefusedError("is a masked array, whose mask would be lost")
    if not array.dtype.isnative:
        raise RefusedError("is big-endian")
    strides = None if array.flags.c_contiguous else array.strides
    dtype = _dtype(array.dtype.name)
    return Memory(array.ctypes.data, dtype, array.itemsize, array.size, array.shape, strides)


def _of_cuda_array(interface: Mapping[str, Any]) -> Memory:
    """CuPy's, Numba's and others'. Like PyTorch, we take two opaque bytes for bfloat16."""
    element = np.dtype(interface["typestr"])
    address = interface["data"][0]
    if interface.get("mask") is not None or not element.isnative:
        raise RefusedError("is masked or big-endian")
    dtype = _dtype("bfloat16" if element.name == "void16" else element.name)
    shape, size = tuple(interface["shape"]), element.itemsize
    packed = tuple(size * math.prod(shape[d + 1 :]) for d in range(len(shape)))
    strides = tuple(interface.get("strides") or packed)
    count = math.prod(shape)
    try:
        gpu = gpu_of(address) if count else HOST
    except UnstickError as error:
        raise RefusedError(f"is not in a GPU's memory: {error}") from None
    is_packed = not count or all(
        extent == 1 or a == b for extent, a, b in zip(shape, strides, packed, strict=True)
    )
    stream = interface.get("stream") or 0
    return Memory(address, dtype, size, count, shape, None if is_packed else strides, gpu, stream)
