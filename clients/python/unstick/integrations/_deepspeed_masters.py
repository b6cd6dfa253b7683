"""Where each of DeepSpeed's optimizers keeps its masters, and how its model gets new weights."""

import abc
import contextlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from deepspeed import comm
from deepspeed.runtime.utils import all_gather_dp_groups

from unstick.errors import RefusedError

Engine = Any
Parameter = Any  # With the attributes that DeepSpeed adds.


class Part(NamedTuple):
    """This rank's run of a parameter's elements, which may be empty."""

    start: int
    weights: torch.Tensor
    master: torch.Tensor | None = None


def shape_of(parameter: Parameter) -> tuple[int, ...]:
    return tuple(getattr(parameter, "ds_shape", parameter.shape))


def _kept(parameter: Parameter) -> torch.Tensor:
    tensor: torch.Tensor = parameter.ds_tensor if hasattr(parameter, "ds_id") else parameter
    return tensor


def stored(parameter: Parameter) -> torch.Tensor:
    """All that this rank keeps of it between passes."""
    return _kept(parameter).detach().view(-1)


def writes_to(parameters: Iterable[Parameter]) -> int:
    return sum(_kept(parameter)._version for parameter in parameters)


class Masters(abc.ABC):
    """It holds no views, since DeepSpeed's `offload_states` moves the memory behind them."""

    def __init__(self, optimizer: Any) -> None:  # noqa: ANN401
        self._optimizer = optimizer

    @abc.abstractmethod
    def trained(self) -> Iterator[tuple[Parameter, Part]]: ...

    def frozen(self, parameter: Parameter) -> Part:
        """Every rank has all of it, so each publishes a share."""
        weights = stored(parameter)
        start, end = (len(weights) * (comm.get_rank() + n) // comm.get_world_size() for n in (0, 1))
        return Part(start, weights[start:end])

    def release(self) -> None:  # noqa: B027
        """Drops the weights that were gathered from the ranks' parts."""

    def gather(self) -> None:  # noqa: B027
        """Collective. Every rank's part has been written."""

    def without_gathering(self) -> contextlib.AbstractContextManager[None]:
        """For a step whose weights will be replaced."""
        return contextlib.nullcontext()


class _Unfused(Masters):
    """Stage 0, with a whole master for each parameter."""

    def trained(self) -> Iterator[tuple[Parameter, Part]]:
        for group in zip(self._optimizer.fp16_groups, self._optimizer.fp32_groups, strict=True):
            for parameter, master in zip(*group, strict=True):
                yield parameter, Part(0, stored(parameter), master.detach().view(-1))


def _side_by_side(
    groups: Sequence[Sequence[Parameter]], flats: Sequence[torch.Tensor]
) -> Iterator[tuple[Parameter, torch.Tensor]]:
    for group, flat in zip(groups, flats, strict=True):
        sizes = [len(stored(parameter)) for parameter in group]
        yield from zip(group, torch.split(flat.detach(), sizes), strict=True)


class _Fused(Masters):
    """Stage 0 with FusedAdam, which has a flat master for each parameter group."""

    def trained(self) -> Iterator[tuple[Parameter, Part]]:
        groups, flats = self._optimizer.fp16_groups, self._optimizer.fp32_groups_flat
        for parameter, master in _side_by_side(groups, flats):
            yield parameter, Part(0, stored(parameter), master)


class _Groups(NamedTuple):
    """A list each, with an item for each parameter group."""

    parameters: Sequence[Sequence[Parameter]]
    flat_weights: Sequence[torch.Tensor]
    partitions: Sequence[Sequence[torch.Tensor]]
    flat_masters: Sequence[torch.Tensor]


class _Stage1And2(Masters):
    """A group's weights are views of one buffer, of which each rank updates an equal part."""

    def _groups(self) -> _Groups:
        one = self._optimizer
        return _Groups(
            one.bit16_groups,
            one.bit16_groups_flat,
            one.parallel_partitioned_bit16_groups,
            one.single_partition_of_fp32_groups,
        )

    def trained(self) -> Iterator[tuple[Parameter, Part]]:
        groups, ranks = self._groups(), self._optimizer.real_dp_process_group
        for parameters, flat, masters, among in zip(
            groups.parameters, groups.flat_weights, groups.flat_masters, ranks, strict=True
        ):
            first = comm.get_rank(among) * len(masters)
            for parameter in parameters:
                weights = stored(parameter)
                at = (weights.data_ptr() - flat.data_ptr()) // flat.itemsize
                if not 0 <= at <= len(flat) - len(weights):
                    raise RefusedError("a parameter has been moved out of DeepSpeed's own memory")
                start, end = (min(max(first + n - at, 0), len(weights)) for n in (0, len(masters)))
                master = masters.detach()[at + start - first :][: end - start]
                yield parameter, Part(start, weights[start:end], master)

    def gather(self) -> None:
        groups, one = self._groups(), self._optimizer
        all_gather_dp_groups(
            groups.flat_weights,
            groups.partitions,
            one.real_dp_process_group,
            one.nccl_start_alignment_factor,
            one.allgather_bucket_size,
        )

    @contextlib.contextmanager
    def without_gathering(self) -> Iterator[None]:
        """The step casts and gathers with no method between, and one all-gather is enough."""
        module: Any = sys.modules[type(self._optimizer).__module__]
        usual, ours = module.all_gather_dp_groups, self._groups().flat_weights

        def unless_ours(groups_flat: object, *args: object, **kwargs: object) -> None:
            if groups_flat is not ours:
                usual(groups_flat, *args, **kwargs)

        module.all_gather_dp_groups = unless_ours
        try:
            yield
        finally:
            module.all_gather_dp_groups = usual


class _Bf16(_Stage1And2):
    """Stage 1 with gradients that accumulate in fp32."""

    def _groups(self) -> _Groups:
        one = self._optimizer
        return _Groups(
            one.bf16_groups,
            one.bf16_groups_flat,
            one.bf16_partitioned_groups,
            one.fp32_groups_flat_partition,
        )


class _Stage3(Masters):
    """Each parameter is cut into equal, padded parts."""

    def trained(self) -> Iterator[tuple[Parameter, Part]]:
        groups, flats = self._optimizer.fp16_groups, self._optimizer.fp32_partitioned_groups_flat
        for parameter, master in _side_by_side(groups, flats):
            part = self.frozen(parameter)
            yield parameter, part._replace(master=master[: len(part.weights)])

    def frozen(self, parameter: Parameter) -> Part:
        weights = stored(parameter)
        start = min(comm.get_rank(parameter.ds_process_group) * len(weights), parameter.ds_numel)
        return Part(start, weights[: parameter.ds_numel - start])

    def release(self) -> None:
        self._optimizer.checkpoint_event_prologue()

    def gather(self) -> None:
        self._optimizer.checkpoint_event_epilogue()


# By exact class: the subclasses write weights at other times, such as during the backward pass.
_KINDS: dict[str, type[Masters]] = {
    "FP16_UnfusedOptimizer": _Unfused,
    "FP16_Optimizer": _Fused,
    "DeepSpeedZeroOptimizer": _Stage1And2,
    "BF16_Optimizer": _Bf16,
    "DeepSpeedZeroOptimizer_Stage3": _Stage3,
}


def masters_in(engine: Engine) -> Masters:
    if (name := type(engine.optimizer).__name__) not in _KINDS:
        raise RefusedError(
            f"this DeepSpeed engine cannot be served: its optimizer is a {name}, "
            f"and not one of {', '.join(_KINDS)}"
        )
    return _KINDS[name](engine.optimizer)
