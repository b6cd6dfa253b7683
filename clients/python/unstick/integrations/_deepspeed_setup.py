"""A DeepSpeed engine's parameters and buffers, as the pieces that a bridge publishes."""

from collections.abc import Iterator

import torch
from torch import nn

from unstick.errors import RefusedError
from unstick.integrations._deepspeed_masters import (
    Engine,
    Parameter,
    Part,
    masters_in,
    shape_of,
    stored,
    writes_to,
)
from unstick.trainer.flat import MasterRange, pieces_of
from unstick.trainer.joining import Terms
from unstick.trainer.marks import bytes_of, mark_of_values, sample_of
from unstick.trainer.pieces import Piece, Setup


def _are_apart(master: torch.Tensor, weights: torch.Tensor) -> bool:
    return master.device != weights.device


def _saved_buffers(model: nn.Module) -> Iterator[tuple[list[str], torch.Tensor]]:
    found: dict[int, tuple[list[str], torch.Tensor]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in module._non_persistent_buffers_set:
                found.setdefault(id(buffer), ([], buffer))[0].append(f"{path}.{name}".lstrip("."))
    return iter(found.values())


class DeepSpeedSetup(Setup):
    """A bridge writes this rank's part of the weights, and `share` then completes the model."""

    def __init__(self, engine: Engine, terms: Terms, *, first_rank: bool) -> None:
        self._engine, self._terms, self._first_rank = engine, terms, first_rank
        self.masters = masters_in(engine)
        self._names: dict[Parameter, list[str]] = {}
        for name, parameter in engine.module.named_parameters(remove_duplicate=False):
            self._names.setdefault(parameter, []).append(name)
        trained = dict(self.masters.trained())
        if strangers := trained.keys() - self._names.keys():
            raise RefusedError(
                f"the optimizer holds {len(strangers)} parameters that are not the model's"
            )
        # Stage 3 may keep some trained parameters in fp32.
        self._rounded = [p for p, part in trained.items() if part.weights.dtype != torch.float32]
        if not self._rounded:
            raise RefusedError(
                "every trained parameter is in float32, so there is nothing to round"
            )
        self._staged: dict[str, torch.Tensor] = {}
        self._shared: list[bytes] = []
        self.overwrites = 0
        """How often DeepSpeed has written the model's weights itself."""
        self.written = False
        """Whether this rank's part has changed since `share`."""

    def parts(self) -> Iterator[tuple[str, Part]]:
        return ((self._names[parameter][0], part) for parameter, part in self._parts())

    def pieces(self) -> list[Piece]:
        ranges = []
        for parameter, part in self._parts():
            name, *aliases = self._names[parameter]
            master, forward = part.weights, None
            if part.master is not None:
                master, forward = part.master, self._beside(name, part.master, part.weights)
            shape = shape_of(parameter)
            ranges.append(
                MasterRange(name, shape, master, forward, start=part.start, aliases=aliases)
            )
        for (name, *aliases), buffer in self._buffers():
            ranges.append(
                MasterRange(name, buffer.shape, buffer.contiguous(), None, aliases=aliases)
            )
        return pieces_of(ranges, self._terms)

    def mark(self) -> object:
        masters = (part.master for _, part in self._parts() if part.master is not None)
        return self.overwrites, bytes_of(map(sample_of, masters))

    def unrounded_mark(self) -> object:
        kept = [part.weights for _, part in self._parts() if part.master is None]
        return mark_of_values([*kept, *(buffer for _, buffer in self._buffers())])

    def release(self) -> None:
        if "lp_params" in getattr(self._engine.optimizer, "offloaded_states", ()):
            raise RefusedError("the model's weights are offloaded: call engine.reload_states()")
        self.masters.release()
        self.written = True

    @torch.inference_mode(False)
    @torch.no_grad()
    def share(self) -> None:
        """Collective. Gives the model what the ranks have written."""
        self.masters.release()
        for name, part in self.parts():
            if name in self._staged:
                part.weights.copy_(self._staged[name])
        self.masters.gather()
        self._shared, self.written = self._sample(), False

    def writes(self) -> int:
        """Much cheaper than a sample of values, but blind to writes through `.data`."""
        return writes_to(self._rounded)

    def is_as_shared(self) -> bool:
        return self._sample() == self._shared

    def _sample(self) -> list[bytes]:
        return bytes_of(sample_of(stored(parameter)) for parameter in self._rounded)

    def _parts(self) -> Iterator[tuple[Parameter, Part]]:
        """In the model's order. What has no master travels as it is."""
        trained, rounded = dict(self.masters.trained()), set(self._rounded)
        for parameter in self._names:
            yield (
                parameter,
                (trained[parameter] if parameter in rounded else self.masters.frozen(parameter)),
            )

    def _buffers(self) -> list[tuple[list[str], torch.Tensor]]:
        """Replicas may drift apart, so rank 0's stand for all."""
        return list(_saved_buffers(self._engine.module)) if self._first_rank else []

    def _beside(self, name: str, master: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Masters that are offloaded are rounded in host memory."""
        if name not in self._staged and not _are_apart(master, weights):
            return weights
        self._staged[name] = self._staged.get(name, weights).to(
            master.device, copy=name not in self._staged
        )
        return self._staged[name]
