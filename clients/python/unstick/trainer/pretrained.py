"""What a transformers model says of its checkpoint: the layout, the config and the tokenizer."""

import copy
import errno
import math
import re
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from unstick._model_files import Savable, files_in, read_files
from unstick.errors import UnstickWarning
from unstick.layout import SavedTensor
from unstick.trainer.conversion import trace
from unstick.trainer.joining import files_of_run
from unstick.trainer.options import Options
from unstick.trainer.pieces import some, without_wrappers
from unstick.trainer.whole_tensors import Entry

# A run may have 128 MiB. This leaves room for the config and a tokenizer that is given.
_MOST_FILE_BYTES = 80 << 20


def _is_pretrained(module: nn.Module) -> bool:
    # If nobody has imported transformers, it is not.
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def outermost(model: nn.Module) -> Iterator[nn.Module]:
    """The model, and what it only wraps."""
    return (m for path, m in model.named_modules() if not without_wrappers(f"{path}.").strip("."))


def pretrained_in(model: nn.Module) -> Any:  # noqa: ANN401
    """The transformers model that `model` is or wraps, or None."""
    return next(filter(_is_pretrained, outermost(model)), None)


def _own_class(module: nn.Module) -> type:
    """FSDP2 gives a module a class of another name, by which transformers finds no rules."""
    kinds = type(module).__mro__
    return next(kind for kind in kinds if not kind.__module__.startswith("torch.distributed."))


def _unwrapped(model: nn.Module, shapes: Mapping[str, tuple[int, ...]]) -> Any:  # noqa: ANN401
    """Answers transformers' questions as the model would if it were not sharded."""

    def twin(module: nn.Module) -> Any:  # noqa: ANN401
        made: object = object.__new__(_own_class(module))
        vars(made).update(vars(module))
        return made

    def named_modules(*_: object, **__: object) -> Iterator[tuple[str, nn.Module]]:
        for path, module in model.named_modules():
            yield (
                without_wrappers(f"{path}.").strip("."),
                twin(module) if _is_pretrained(module) else module,
            )

    def get_parameter(name: str) -> torch.Tensor:
        # A rule that transposes experts unless they have the model's shape never does so when
        # saving. But the hub has them transposed, and engines take them only so.
        parameter = torch.empty(shapes[name], device="meta")
        if parameter.dim() != 3:
            return parameter
        if parameter.shape == parameter.mT.shape:
            _warn(
                f"the experts in {name} are square, so transformers cannot tell whether a "
                "checkpoint has them transposed. They are saved as they are, which engines misread"
            )
        return parameter.mT

    root = twin(model)
    vars(root).update(named_modules=named_modules, get_parameter=get_parameter)
    return root


def _tied_copies(model: nn.Module, names: Sequence[str]) -> set[str]:
    """The names of a tie that transformers does not save."""
    patterns = [
        without_wrappers(f"{path}.{key}").lstrip(".")
        for path, module in model.named_modules()
        for key in getattr(module, "_tied_weights_keys", None) or ()
    ]
    return {name for name in names if any(re.search(pattern, name) for pattern in patterns)}


def layout_of(model: Any, entries: Sequence[Entry]) -> list[SavedTensor]:  # noqa: ANN401
    """As `save_pretrained` would write it, by transformers' own rules."""
    entries = [entry for entry in entries if math.prod(entry.shape)]
    shapes = {name: entry.shape for entry in entries for name in entry.names}
    run_names = {name: entry.name for entry in entries for name in entry.names}
    copies = _tied_copies(
        model, [name for one in entries if len(one.names) > 1 for name in one.names]
    )
    # Releases before 5 save a model as it is, apart from some names that engines take either way.
    revert = getattr(sys.modules["transformers.modeling_utils"], "revert_weight_conversion", None)
    if revert is None:
        return []
    root = _unwrapped(model, shapes)
    traced = trace(lambda tensors: revert(root, tensors), shapes)

    merged: dict[object, SavedTensor] = {}
    for saved in sorted(traced, key=lambda one: one.parts[0].tensor in copies):
        parts = tuple(part._replace(tensor=run_names[part.tensor]) for part in saved.parts)
        first = merged.setdefault(parts, replace(saved, parts=parts))
        if first.name != saved.name:
            merged[parts] = replace(first, aliases=tuple(sorted((*first.aliases, saved.name))))
    unchanged = {entry.unchanged for entry in entries}
    return [saved for saved in merged.values() if saved not in unchanged]


def origin_of(model: Any) -> Path | None:  # noqa: ANN401
    """The folder that it was loaded from, which may be in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    name, revision = model.config.name_or_path, getattr(model.config, "_commit_hash", None)
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    try:
        config = try_to_load_from_cache(name, "config.json", revision=revision)
    except ValueError:  # A folder that has gone.
        return None
    return Path(config).parent if isinstance(config, str) else None


def _files_of_origin(folder: Path) -> dict[str, bytes]:
    """Nobody asked for them, so what is wrong with them must not end training."""
    files, left_out = {}, []
    room = _MOST_FILE_BYTES
    for path in sorted(files_in(folder)):
        try:
            if (size := path.stat().st_size) > room:
                raise OSError(errno.EFBIG, "too large")
            files[str(path.relative_to(folder))] = path.read_bytes()
            room -= size
        except OSError as error:
            left_out.append(f"{path} ({error.strerror})")
    if left_out:
        _warn(f"these files will not come along with the weights: {some(left_out)}")
    return files


def _warn(message: str) -> None:
    warnings.warn(message, UnstickWarning, stacklevel=2)


def files_of(model: Any, options: Options, served: torch.dtype) -> Mapping[str, bytes]:  # noqa: ANN401
    """Each replaces those before: the run's, its origin's, its own, and a given tokenizer's."""
    if options.files is not None and not isinstance(options.files, Savable):
        return read_files(options.files)
    files = files_of_run(options)
    if (origin := origin_of(model)) is not None:
        files |= _files_of_origin(origin)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [_own_class(model).__name__], served
    files["config.json"] = config.to_json_string().encode()
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        generation = copy.copy(model.generation_config)
        generation.compile_config = None  # It cannot be read back.
        files["generation_config.json"] = generation.to_json_string().encode()
    if options.files is None:
        return files
    # It may have had its chat templates removed.
    return {n: c for n, c in files.items() if not n.endswith(".jinja")} | dict(
        read_files(options.files)
    )


class Described(NamedTuple):
    options: Options
    problem: str = ""
    """Why the model's own class could not read what `save_pretrained` would write."""


def describe(
    model: nn.Module | None,
    entries: Sequence[Entry],
    options: Options,
    served: torch.dtype,
    *,
    with_files: bool,
) -> Described:
    """Completes `options` with what the model itself can tell."""
    if model is None or (found := pretrained_in(model)) is None:
        return Described(options)
    if with_files:
        options = replace(options, files=files_of(found, options, served))
    if options.layout is not None:
        return Described(options)
    try:
        return Described(replace(options, layout=layout_of(found, entries)))
    except Exception as error:  # Training does not depend on it.
        problem = f"transformers' conversion to a checkpoint cannot be followed: {error}"
        _warn(
            f"{problem}. Files and engines will get the tensors as the live model has them. "
            "Give layout= to describe the checkpoint, or layout=[] to accept that"
        )
        return Described(options, problem)
