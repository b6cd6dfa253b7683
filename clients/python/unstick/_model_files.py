"""The config and tokenizer files that travel with a run's weights."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, runtime_checkable

from unstick import _checks
from unstick.errors import RefusedError
from unstick.v1.model_pb2 import ModelFile

RECORD_FILE = "unstick-rounding.json"

_ENDINGS = (".json", ".txt", ".model", ".spm", ".jinja", ".py", ".tiktoken", ".codes")
_FOLDERS = ("", "additional_chat_templates/", "*_tokenizer/")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


@runtime_checkable
class Savable(Protocol):
    """Such as a tokenizer or a processor."""

    def save_pretrained(self, folder: str, /) -> object: ...


Files = str | os.PathLike[str] | Mapping[str, bytes] | Savable


def read_files(files: Files) -> Mapping[str, bytes]:
    if isinstance(files, str | os.PathLike):
        is_hub_id = (
            isinstance(files, str) and _HUB_ID.fullmatch(files) and not os.path.exists(files)
        )
        if found := read_folder(download(str(files)) if is_hub_id else Path(files)):
            return found
        raise RefusedError(f"{files} holds no config or tokenizer files")
    if isinstance(files, Savable):
        with tempfile.TemporaryDirectory() as folder:
            files.save_pretrained(folder)
            return read_folder(Path(folder))
    if not isinstance(files, Mapping):
        raise RefusedError(
            "files must be a folder, a hub id, a tokenizer, or a mapping from names to contents"
        )
    for name, content in files.items():
        if not isinstance(content, bytes):
            raise RefusedError(f"the content of file {name!r} must be bytes")
    return files


def model_files_of(files: Files | None) -> list[ModelFile]:
    found = {} if files is None else read_files(files)
    return [ModelFile(name=_checks.text("a file name", n), content=c) for n, c in found.items()]


def download(hub_id: str) -> Path:
    """Only these files, and no weights."""
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(hub_id, allow_patterns=[f"*{end}" for end in _ENDINGS]))
    except Exception as error:
        raise RefusedError(
            f"cannot read the model's files: {hub_id} is no folder, and as a hub id: {error}"
        ) from None


def files_in(folder: Path) -> list[Path]:
    """The same as `unstick push` takes."""
    return [
        path
        for inner in _FOLDERS
        for path in folder.glob(f"{inner}*")
        if path.name.endswith(_ENDINGS)
        and not path.name.endswith(".index.json")
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and path.name not in ("unstick.json", RECORD_FILE)
        and not path.is_dir()
    ]


def read_folder(folder: Path) -> dict[str, bytes]:
    try:
        os.listdir(folder)  # A glob would hide why it cannot be read.
        return {str(path.relative_to(folder)): path.read_bytes() for path in files_in(folder)}
    except OSError as error:
        raise RefusedError(f"cannot read the model's files: {error}") from None
