"""Watches the PyTorch operations of an engine's own loader, and tells a Provenance of them."""

import functools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from unstick._regions import storage_of
from unstick.engines.provenance import Provenance

# They return their first argument's elements, in order. Some arrive only in inference mode.
_PINS = {"_pin_memory", "pin_memory"}
_COPIES = {"_to_copy", "clone", "contiguous", "flatten", "reshape", "to", *_PINS}
_OVERWRITES = {"fill_", "zero_"}
# Most of a loader's operations, which move no values.
_VIEW_NAMES = """alias as_strided chunk detach expand narrow permute select slice split squeeze t
transpose unbind unsqueeze view"""
_VIEWS = {
    operation
    for packet in (getattr(torch.ops.aten, name) for name in _VIEW_NAMES.split())
    for operation in (getattr(packet, overload) for overload in packet.overloads())
    if operation.is_view
}
_COPY = torch.ops.aten.copy_.default


def is_plain(kind: type[torch.Tensor]) -> bool:
    """False for subclasses that only wrap other tensors."""
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def only_shapes(operation: str) -> bool:
    """Whether it reads no values."""
    return operation.endswith("_like") or operation.startswith("new_")


def _tensors(values: object) -> list[torch.Tensor]:
    return [v for v in tree_leaves(values) if torch.is_tensor(v) and v.layout == torch.strided]


@functools.cache
def _written_arguments(operation: Any) -> list[tuple[int, str]]:  # noqa: ANN401
    arguments = enumerate(operation._schema.arguments)
    return [(at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write]


class Observer(TorchDispatchMode):
    """In a rehearsal, writes to the storages of `protected` are noted and left undone."""

    def __init__(self, provenance: Provenance, protected: Iterable[torch.Tensor] = ()) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._provenance = provenance
        self._protected: Collection[StorageWeakRef] = set(map(storage_of, protected))

    def __torch_dispatch__(
        self,
        func: Any,  # noqa: ANN401
        types: Sequence[type[torch.Tensor]],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if not all(map(is_plain, types)):
            return NotImplemented  # The subclass goes first, and its own operations come here.
        kwargs, provenance = kwargs or {}, self._provenance
        if func in _VIEWS:
            return func(*args, **kwargs)
        if func is _COPY and not provenance.rehearsal and torch.is_tensor(args[1]):
            if not args[0].is_meta:  # Engines count elements by loading into meta tensors.
                provenance.overwrite(args[0], args[1], lambda: func(*args, **kwargs))
                return args[0]
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        targets = _tensors(
            [args[at] if at < len(args) else kwargs.get(n) for at, n in _written_arguments(func)]
        )
        if self._provenance.rehearsal:
            result = self._pretend(func, args, kwargs, inputs, targets)
        else:
            if not only_shapes(func.overloadpacket.__name__):
                provenance.check(inputs, targets)
            result = func(*args, **kwargs)
        if torch.Tag.inplace_view not in func.tags:
            self._note(func, args, kwargs, inputs, targets, result)
        return result

    def _pretend(
        self,
        func: Any,  # noqa: ANN401
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        targets: list[torch.Tensor],
    ) -> object:
        name = func.overloadpacket.__name__
        valueless = any(tensor.is_meta for tensor in inputs)
        if targets and (valueless or any(storage_of(t) in self._protected for t in targets)):
            if name == "copy_" and torch.is_tensor(args[1]):
                args[1].expand(args[0].shape)  # Raises where the copy would.
            return targets[0] if func._schema.returns else None
        if not valueless:
            return func(*args, **kwargs)
        if name in ("_local_scalar_dense", "item"):
            return 1
        if name in _PINS:
            return args[0].clone()
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to("meta"), (args, kwargs))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("meta"), (args, kwargs))
        return func(*args, **kwargs)

    def _note(
        self,
        func: Any,  # noqa: ANN401
        args: Sequence[Any],
        kwargs: dict[str, Any],
        inputs: list[torch.Tensor],
        targets: list[torch.Tensor],
        result: object,
    ) -> None:
        provenance, name = self._provenance, func.overloadpacket.__name__
        known = set(map(storage_of, inputs))
        outputs = _tensors(result)
        written = targets + [tensor for tensor in outputs if storage_of(tensor) not in known]
        if not provenance.rehearsal:  # Engines count elements by loading into meta tensors.
            written = [tensor for tensor in written if not tensor.is_meta]
        if only_shapes(name):
            provenance.measured |= {
                staged for one in inputs if (staged := provenance.of(one).staged)
            }
        if (outputs and not written) or only_shapes(name):
            return  # No values moved.
        if copies := list(_copies(name, args, kwargs, written)):
            for target, source in copies:
                provenance.copy(target, source, placing=name == "copy_")
            return
        sources = inputs[1:] if name in (*_OVERWRITES, "copy_") else inputs
        names = {one for tensor in sources for one in provenance.read(tensor)}
        for target in written:
            provenance.compute(target, names)
        if func.namespace != "aten" or name in ("_local_scalar_dense", "item"):
            provenance.consumed |= names


def _copies(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], written: list[torch.Tensor]
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The targets and sources of an operation that only copies."""
    if name == "copy_":
        if torch.is_tensor(args[1]):  # vLLM sets its attention's scales from plain numbers.
            yield args[0], args[1]
    elif name in _COPIES:
        yield written[0].view(args[0].shape), args[0]
    elif name == "cat":
        dimension, start = args[1] if len(args) > 1 else kwargs.get("dim", 0), 0
        for part in filter(torch.numel, args[0]):
            yield written[0].narrow(dimension, start, part.shape[dimension]), part
            start += part.shape[dimension]
