"""What the worker needs from an inference engine."""

import contextlib
from collections.abc import Iterator

import torch

from unstick.engines.observer import is_plain


class Engine:
    """One rank's model. As it stands, it suits a model that loads in place."""

    loads_at_once = False
    """Whether it needs all tensors in one group."""

    def __init__(
        self, model: torch.nn.Module, device: torch.device, rank: int = 0, world_size: int = 1
    ) -> None:
        self.model, self.device, self.rank, self.world_size = model, device, rank, world_size

    def begin(self) -> None:
        """Comes before the first group of a load."""

    def adjust(self, name: str, tensor: torch.Tensor) -> None:
        """May change what has arrived of a tensor, in place. The read-back expects the result."""

    def load_weights(self, weights: list[tuple[str, torch.Tensor]]) -> None:
        """Takes a group of tensors in a checkpoint's shapes, on this thread. It may keep them."""
        self.model.load_weights(weights)  # type: ignore[operator]

    def finish(self) -> None:
        """Post-processes a load. The read-back follows."""

    def abandon(self) -> None:
        """Leaves the model fit for another `begin`, after a failure."""

    def rehearsing(self) -> contextlib.AbstractContextManager[object]:
        """Lets `load_weights` be called without `begin`. Its writes are then left undone."""
        return contextlib.nullcontext()

    def may_repack(self, parameter: str) -> bool:
        """Whether kernels that PyTorch does not see, such as Triton's, may rewrite it.

        vLLM and SGLang mark quantized layers in the same way.
        """
        method = getattr(self._module_of(parameter), "quant_method", None)
        return method is not None and not type(method).__name__.startswith("Unquantized")

    def may_move(self, parameter: str) -> bool:
        """Whether post-processing may have moved its elements about, as it does with experts."""
        module = self._module_of(parameter)
        return hasattr(module, "moe_config") or hasattr(module, "moe_runner_config")

    def _module_of(self, parameter: str) -> object:
        module = self.model.get_submodule(parameter.rpartition(".")[0])
        return getattr(module, "base_layer", module)  # Beneath what serves its adapters.

    def is_resident(self) -> bool:
        """False while the engine has put the weights aside, and will fetch them by itself."""
        return True

    def takes_directly(self, parameter: str) -> bool:
        """Whether copies into it, between `begin` and `finish`, need not go through the loader."""
        return False

    def note_written(self, parameter: str) -> None:
        """It has been filled directly."""

    def is_derived(self, parameter: str) -> bool:
        """Whether post-processing makes it from others, so that no checkpoint has it."""
        return False

    def check_can_fill(self, parameters: set[str]) -> None:
        """Raises if a load would lose what a rehearsal, which is still open, has put in these."""

    def check_can_keep(self, parameters: list[str]) -> None:
        """Raises if a load that leaves these out would fail, or spoil them."""

    def is_padded(self, parameter: torch.Tensor) -> bool:
        """Whether a complete load leaves some of it unwritten."""
        return False

    def tensors(self) -> dict[str, torch.Tensor]:
        """All that the model's modules hold now, with parameters first."""
        found = [*self.model.named_parameters(), *self.model.named_buffers(), *self._attributes()]
        return {
            name: tensor
            for name, tensor in found
            if is_plain(type(tensor)) and tensor.layout == torch.strided and tensor.numel()
        }

    def _attributes(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, module in self.model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, torch.Tensor):
                    yield f"{prefix}.{name}".lstrip("."), value
