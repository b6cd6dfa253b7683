"""Megatron-Core: a GPT under the distributed optimizer, served as a transformers model."""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
import transformers
from megatron.core.utils import unwrap_model
from torch import nn

from unstick.errors import RefusedError
from unstick.integrations import _megatron_refusals as refusals
from unstick.integrations._megatron_names import FAMILIES
from unstick.integrations._megatron_refusals import Chunk, Config, Optimizer
from unstick.integrations._megatron_shards import Shards
from unstick.records import Version
from unstick.trainer.bridge import Bridge
from unstick.trainer.joining import Terms, terms_of
from unstick.trainer.optimizers import own_step
from unstick.trainer.options import Keywords, Options, options_of
from unstick.trainer.pieces import some
from unstick.trainer.progress import Duty
from unstick.trainer.ranks import Ranks

if TYPE_CHECKING:
    from typing_extensions import Unpack

_attached: "weakref.WeakSet[Chunk]" = weakref.WeakSet()


@contextlib.contextmanager
def _replaced(owner: object, name: str, method: Callable[..., object]) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name]} if name in own else {}
    own[name] = method
    try:
        yield
    finally:
        del own[name]
        own.update(before)


def _followed(
    owner: object, name: str, then: Callable[[], None]
) -> contextlib.AbstractContextManager[None]:
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*args: object, **kwargs: object) -> object:
        result = method(*args, **kwargs)
        then()
        return result

    return _replaced(owner, name, both)


class MegatronBridge(Bridge):
    """What `attach` returns."""

    def __init__(
        self,
        shards: Shards,
        chunks: Sequence[Chunk],
        optimizer: Optimizer,
        parts: Sequence[Optimizer],
        pretrained: nn.Module,
        options: Options,
        terms: Terms,
        ranks: Ranks,
        stack: contextlib.ExitStack,
    ) -> None:
        self._shards, self._chunks, self._parts = shards, chunks, parts
        self._count = _step_of(parts)
        self._gathered: object = None  # The mark at which the whole model last got its bits.
        super().__init__(shards, pretrained, lambda: self._count, options, terms, ranks, stack)
        hooks = self._stack
        step = functools.partial(self._step_and_round, optimizer.step_with_ready_grads)
        hooks.enter_context(_replaced(optimizer, "step_with_ready_grads", step))
        # A checkpoint is loaded in several calls, so rounding waits until the weights are used.
        for part in parts:
            hooks.enter_context(_followed(part, "load_state_dict", self._after_load))
            for name in (
                "load_parameter_state_from_dp_zero",
                "reload_model_params",
                "_copy_main_params_to_model_params",
            ):
                hooks.enter_context(_followed(part, name, shards.note_change))
        for chunk in chunks:
            # Not every training schedule calls the model's own forward.
            hooks.enter_context(_followed(chunk, "zero_grad_buffer", self._before_use))
            hooks.enter_context(unwrap_model(chunk).register_forward_pre_hook(self._before_use))
            _attached.add(chunk)
            hooks.callback(_attached.discard, chunk)

    def publish(self) -> Version | None:
        self._gathered = None  # The masters may have been written directly.
        return super().publish()

    def refresh(self) -> None:
        """Collective. Gives the model its bits now, as its next use would, and publishes nothing.

        Call it after `attach` or a load if the masters are about to be offloaded.
        """
        self._check_open()
        self._refresh()

    def _after_load(self) -> None:
        self._count = _step_of(self._parts)
        self._shards.note_change()

    def _before_use(self, *_: object) -> None:
        """It must not publish, since the later pipeline stages are waiting for this one."""
        if self._gathered != self._shards.mark():
            self._refresh()

    def _step_and_round(self, step: Callable[[], bool]) -> bool:
        """Megatron does not come here for a step that it skips."""
        with contextlib.ExitStack() as held_back:
            # Each optimizer would gather its own cast as soon as it has stepped. That cast stays,
            # since nothing else updates the padding of the vocabulary.
            for group in self._shards.bucket_groups:
                held_back.enter_context(_replaced(group, "start_param_sync", lambda **_: None))
            stepped = step()
        self._count += 1
        if self._chunks[0].ddp_config.overlap_param_gather:
            self._gathered = self._shards.mark()  # The next forward pass does it, bucket by bucket.
        try:
            self._advance(resumed=self._ranks.any(self._progress.duty is Duty.PUBLISH)[0])
        finally:
            self._refresh()
        return stepped

    def _refresh(self) -> None:
        super()._refresh()
        if self._gathered != (mark := self._shards.mark()):
            with torch.no_grad():
                for chunk in self._chunks:
                    chunk.start_param_sync(force_sync=True)
            self._gathered = mark


def _step_of(parts: Iterable[Optimizer]) -> int:
    return own_step(part.optimizer for part in parts) or 0


def _transformers_model(pretrained: "str | os.PathLike[str] | Config") -> Any:  # noqa: ANN401
    """With no values."""
    if pretrained is None:
        raise RefusedError(
            "Megatron does not know the model's Hugging Face config: "
            "give attach its folder, hub id or config as pretrained="
        )
    config: Config = pretrained
    if not isinstance(pretrained, transformers.PretrainedConfig):
        try:
            config = transformers.AutoConfig.from_pretrained(pretrained, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise RefusedError(f"cannot read the config of {pretrained}: {error}") from None
    if config.model_type not in FAMILIES:
        raise RefusedError(
            f"Megatron's names are known for {', '.join(FAMILIES)}, but not {config.model_type}"
        )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), attn_implementation="eager"
        )
    model.generation_config = None  # These defaults would replace the folder's own.
    return model


def attach(
    model: Chunk | Sequence[Chunk],
    optimizer: Optimizer,
    *,
    pretrained: "str | os.PathLike[str] | Config" = None,
    **keywords: "Unpack[Keywords]",
) -> MegatronBridge:
    """Collective. Like `unstick.attach`, for a Megatron GPT and its distributed optimizer.

    Args:
        model: This rank's chunks, each in Megatron's DistributedDataParallel.
        optimizer: What `get_megatron_optimizer` made for them.
        pretrained: The folder, hub id or config of the same model in transformers. By default it
            is the `hf_model_id` that Megatron-Bridge notes in the model's config.
    """
    options = options_of(keywords)
    if options.keep_inputs or options.lora:
        raise RefusedError("keep_inputs and lora are not for Megatron")
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    with contextlib.ExitStack() as stack:
        ranks = stack.enter_context(contextlib.closing(Ranks(options.process_group)))
        terms = terms_of(options, ranks)
        with ranks.together():
            parts = refusals.distributed_optimizers(chunks, optimizer)
            if any(chunk in _attached for chunk in chunks):
                raise RefusedError("this model is already attached: close that bridge first")
            first = unwrap_model(chunks[0])
            theirs = _transformers_model(pretrained or getattr(first.config, "hf_model_id", None))
            refusals.check_same_model(first, theirs.config)
            shards = Shards(chunks, parts, theirs, terms)
            if _step_of(parts):
                shards.note_change()
            shards.release()
            mine = list({name for piece in shards.pieces() for name in piece.names})
        found = {name for names in ranks.gather(mine) for name in names}
        if missing := [name for name in theirs.state_dict() if name not in found]:
            raise RefusedError(f"no rank has the transformers model's {some(missing)}")
        return MegatronBridge(
            shards, chunks, optimizer, parts, theirs, options, terms, ranks, stack
        )
