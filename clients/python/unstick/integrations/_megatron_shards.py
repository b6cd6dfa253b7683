"""One rank's shards of a Megatron GPT, as ranges of a transformers model's tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from megatron.core.utils import unwrap_model
from torch import nn

from unstick.errors import RefusedError
from unstick.integrations._megatron_names import Block, Layer, Place, Share, blocks_of, runs_of
from unstick.integrations._megatron_refusals import Chunk, Optimizer
from unstick.trainer.flat import MasterRange, pieces_of
from unstick.trainer.joining import Terms
from unstick.trainer.marks import mark_of_values, sample_of
from unstick.trainer.pieces import Piece, Setup


class _Shard(NamedTuple):
    """It holds the very tensors that Megatron does, since offloading replaces their memory."""

    name: str
    tensor: torch.Tensor
    blocks: list[Block]
    elements: slice
    master: torch.Tensor | None = None

    def in_model(self) -> torch.Tensor:
        if not self.tensor.untyped_storage().size():
            raise RefusedError(f"{self.name} is offloaded: bring the model and its masters back")
        return self.tensor.data.view(-1)[self.elements]


def _place_of(model: Chunk) -> Place:
    groups = model.pg_collection
    return Place(
        [
            Layer(layer.layer_number - 1, getattr(layer.mlp, "local_expert_indices", ()))
            for layer in model.decoder.layers
        ],
        model.config.num_query_groups,
        *(Share(group.rank(), group.size()) for group in (groups.tp, groups.expt_tp)),
    )


def _saved_tensors(model: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    yield from model.named_parameters()
    for path, module in model.named_modules():
        # A router's bias is 16-bit until its first use.
        getattr(module, "_maintain_float32_expert_bias", lambda: None)()
        for name, buffer in module.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, buffer


class Shards(Setup):
    """Its forward weights are this rank's shards of the model, which Megatron then gathers."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        optimizers: Sequence[Optimizer],
        pretrained: nn.Module,
        terms: Terms,
    ) -> None:
        self._terms = terms
        self.bucket_groups = [
            g for c in chunks for g in c.bucket_groups + c.expert_parallel_bucket_groups
        ]
        theirs = pretrained.state_dict(keep_vars=True)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in theirs.items()}
        ties: dict[int, list[str]] = {}
        for name, tensor in theirs.items():
            ties.setdefault(id(tensor), []).append(name)
        self._names = {name: ties[id(tensor)] for name, tensor in theirs.items()}

        trained = {p for one in optimizers for buffer in one.buffers for p in buffer.params}
        ranges = {
            parameter: one._get_model_param_range_map(parameter)["param"]
            for one in optimizers
            for parameter in one.model_param_gbuf_map
        }
        self._stepped: list[_Shard] = []
        self._others: list[_Shard] = []  # Buffers and frozen parameters.
        self._with_masters: list[torch.Tensor] = []  # Here or on another data-parallel rank.
        for model in unwrap_model(list(chunks)):
            place = _place_of(model)
            for name, tensor in _saved_tensors(model):
                blocks = blocks_of(name, tuple(tensor.shape), place, self._shapes)
                if tensor not in trained:
                    self._others.append(_Shard(name, tensor, blocks, slice(0, tensor.numel())))
                    continue
                if tensor.dtype != torch.float32:
                    self._with_masters.append(tensor)
                if (mine := ranges.get(tensor)) is not None:
                    master = getattr(tensor, "main_param", None)
                    elements = slice(mine.start, mine.end)
                    self._stepped.append(_Shard(name, tensor, blocks, elements, master))
        self._changes = 0
        self._masters_are_new = False
        self._writes = -1

    def note_change(self) -> None:
        """The optimizer has stepped, been loaded, or made its own copy to the model."""
        self._changes += 1
        self._masters_are_new = True

    def pieces(self) -> list[Piece]:
        shards = (*self._stepped, *self._others)
        return pieces_of([one for shard in shards for one in self._ranges_of(shard)], self._terms)

    def mark(self) -> object:
        """All ranks of a pipeline stage see it change together, so they can gather when it does."""
        return self._changes, self._writes_so_far()

    def unrounded_mark(self) -> object:
        return mark_of_values(shard.tensor for shard in self._others)

    def release(self) -> None:
        """The model's memory is about to be written."""
        for group in self.bucket_groups:
            if group.param_gather_handle is not None:
                group.start_param_sync(force_sync=True)  # It then only waits.
        writes = self._writes_so_far()
        if writes != self._writes and not self._masters_are_new:
            self._check_model_is_of_masters()
        self._writes, self._masters_are_new = writes, False

    def _writes_so_far(self) -> int:
        """Loading a model counts. Megatron's own copies and gathers do not."""
        return sum(parameter._version for parameter in self._with_masters)

    def _ranges_of(self, shard: _Shard) -> Iterator[MasterRange]:
        in_model = shard.in_model()
        for block, start, part in runs_of(shard.blocks, shard.elements.start, shard.elements.stop):
            master, forward = in_model[part], None
            if shard.master is not None:
                master, forward = shard.master.data[part], master
            name, *aliases = self._names[block.name]
            shape = self._shapes[name]
            yield MasterRange(
                name, shape, master, forward, start=start, within=block.box, aliases=aliases
            )

    def _check_model_is_of_masters(self) -> None:
        for shard in self._stepped:
            if shard.master is not None:
                found, master = sample_of(shard.in_model()), sample_of(shard.master.data)
                # Any rounding is within one step of bf16, or of fp16's smallest values.
                if not torch.allclose(found.to(master), master, 2**-7, 2**-24, equal_nan=True):
                    raise RefusedError(
                        f"the model's {shard.name} was loaded without its master, which would "
                        "replace it: load the optimizer too, or call its reload_model_params()"
                    )
