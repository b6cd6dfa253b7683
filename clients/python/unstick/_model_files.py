"""The config and tokenizer files that travel with a run's weights."""

import os
from collections.abc import Mapping
from pathlib import Path

from unstick import _checks
from unstick.errors import RefusedError
from unstick.v1.model_pb2 import ModelFile

_ENDINGS = (".json", ".txt", ".model", ".spm", ".jinja", ".py", ".tiktoken")


def model_files_of(files: str | os.PathLike[str] | Mapping[str, bytes] | None) -> list[ModelFile]:
    if files is None:
        return []
    if isinstance(files, str | os.PathLike):
        files = _read_folder(Path(files))
    if not isinstance(files, Mapping):
        raise RefusedError("files must be a folder, or a mapping from names to contents")
    for name, content in files.items():
        if not isinstance(content, bytes):
            raise RefusedError(f"the content of file {name!r} must be bytes")
    return [ModelFile(name=_checks.text("a file name", n), content=c) for n, c in files.items()]


def _read_folder(folder: Path) -> dict[str, bytes]:
    """Takes the same files as `unstick push`."""
    try:
        files = {
            path.name: path.read_bytes()
            for path in folder.iterdir()
            if path.name.endswith(_ENDINGS)
            and not path.name.endswith(".index.json")
            and not path.name.startswith(".")
            and path.name != "unstick.json"
            and not path.is_dir()
        }
    except OSError as error:
        raise RefusedError(f"cannot read the model's files: {error}") from None
    if not files:
        raise RefusedError(f"{folder} holds no config or tokenizer files")
    return files
