"""The place that an engine has for one LoRA adapter, which is loaded as if it were a model."""

import abc
import contextlib
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import torch

from unstick.engines.engine import Engine
from unstick.errors import RefusedError

CONFIG_FILE = "adapter_config.json"

Config = dict[str, Any]
Tensors = dict[str, torch.Tensor]


class AdapterSlot(Engine, abc.ABC):
    """`name` is what clients ask for, and `source` the path that the server knows it by.

    Engines keep an adapter in host memory, and copy it into a slot of their buffers when they
    need it. They may evict it, and ask for it again, so this keeps the last one too.
    """

    loads_at_once = True

    def __init__(self, base: Engine, name: str, source: str) -> None:
        super().__init__(torch.nn.Module(), torch.device("cpu"), base.rank, base.world_size)
        self.name, self.source = name, source
        self.config: Config = {}
        """PEFT's, for the next load."""
        self._held: tuple[Config, Tensors] | None = None
        self._rehearsing = False

    @abc.abstractmethod
    def _buffers(self) -> Tensors:
        """All that adapters are copied into. The first dimension is the slot."""

    @abc.abstractmethod
    def _slot(self) -> int | None:
        """Where this adapter is now, unless it has been evicted."""

    @abc.abstractmethod
    def _write(self, tensors: Tensors, slot: int) -> None:
        """What the engine does to fill a slot, with none of its bookkeeping."""

    @abc.abstractmethod
    def _install(self) -> None:
        """Puts the held adapter in the place of the last one, and in a slot."""

    def _last(self) -> tuple[Config, Tensors]:
        if self._held is None:
            raise RefusedError(f"no version of adapter {self.name!r} has been loaded")
        return self._held

    def load_weights(self, weights: list[tuple[str, torch.Tensor]]) -> None:
        if not self._rehearsing:
            self._held = self.config, dict(weights)
            self._install()
            return
        try:
            self._write(dict(weights), self._slot() or 0)
        except RefusedError:
            raise
        except Exception as error:
            said = f"{type(error).__name__}: {error}"[:1000]
            raise RefusedError(f"the engine refuses the adapter: {said}") from None

    @contextlib.contextmanager
    def rehearsing(self) -> Iterator[None]:
        self._rehearsing = True
        try:
            yield
        finally:
            self._rehearsing = False

    def is_resident(self) -> bool:
        return self._slot() is not None

    def may_repack(self, parameter: str) -> bool:
        return False

    def tensors(self) -> Tensors:
        slot = self._slot() or 0
        return {name: buffer[slot] for name, buffer in self._buffers().items() if buffer.numel()}


@runtime_checkable
class ServesAdapters(Protocol):
    """An Engine that has this method can serve adapters."""

    def make_slot(self, name: str, source: str) -> AdapterSlot:
        """The place for an adapter on top of this model. It is asked for once for each name."""
