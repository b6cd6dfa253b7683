"""Writes the served model, and the record that gives it again from saved masters."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

import torch
from google.protobuf import json_format

from unstick._executable import find_executable
from unstick._memory import dtype_number
from unstick._model_files import RECORD_FILE, Files, model_files_of
from unstick._regions import packed_strides
from unstick.errors import RefusedError
from unstick.kernels import digest
from unstick.layout import SavedTensor, layout_message
from unstick.records import Format, Mode, format_number, mode_number
from unstick.shard import Shard
from unstick.trainer.pieces import Piece, Rounding
from unstick.trainer.whole_tensors import Entry, Stream
from unstick.v1 import model_pb2

_SAMPLE_ELEMENTS = 256


@dataclass(frozen=True)
class Served:
    """All that decides on the served checkpoint, apart from the masters."""

    rounding: Rounding
    step: int
    keep: Sequence[str]
    entries: Sequence[Entry]
    layout: Sequence[SavedTensor]


def _sample_of(piece: Piece) -> model_pb2.RoundingRecord.Sample:
    """The end of its last row."""
    values = piece.master[(-1,) * (piece.master.dim() - 1)].reshape(-1)[-_SAMPLE_ELEMENTS:]
    end = piece.start + piece.master.numel()
    if piece.offset is not None:
        steps = zip(piece.offset, piece.master.shape, packed_strides(piece.shape), strict=True)
        end = 1 + sum((offset + extent - 1) * stride for offset, extent, stride in steps)
    part = model_pb2.FlatRange(start=end - len(values), count=len(values))
    number = digest(Shard(values.contiguous(), piece.shape, start=part.start))
    return model_pb2.RoundingRecord.Sample(tensor=piece.name, range=part, digest=f"{number:032x}")


def write_record(folder: Path, served: Served, pieces: Iterable[Piece]) -> None:
    record = model_pb2.RoundingRecord(
        format=1,
        seed=served.rounding.seed,
        step=served.step,
        mode=mode_number(served.rounding.mode),
        redraw_every=served.rounding.redraw_every,
        keep=served.keep,
        ties=[model_pb2.Tie(names=entry.names) for entry in served.entries if len(entry.names) > 1],
        layout=layout_message(served.layout),
        exponents=served.rounding.exponents,
        samples=[_sample_of(p) for p in pieces if p.master.numel()],
    )
    fields = json_format.MessageToDict(record, preserving_proto_field_name=True)
    if exponents := fields.get("exponents"):  # A map has no order of its own.
        fields["exponents"] = dict(sorted(exponents.items()))
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in fields.items())
    partial = folder / f".{RECORD_FILE}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        partial.replace(folder / RECORD_FILE)
    except OSError as error:
        raise RefusedError(f"cannot record the rounding: {error}") from None


def has_record(folder: Path) -> bool:
    return (folder / RECORD_FILE).exists()


def recorded_rounding(folder: Path) -> Rounding:
    record = model_pb2.RoundingRecord()
    try:
        json_format.ParseDict(json.loads((folder / RECORD_FILE).read_bytes()), record)
    except (OSError, ValueError, json_format.ParseError) as error:
        raise RefusedError(f"cannot read the record of {folder}: {error}") from None
    mode = cast("Mode", model_pb2.Mode.Name(record.mode).removeprefix("MODE_").lower())
    served: Format = "fp8" if record.exponents else "bf16"
    return Rounding(record.seed, mode, record.redraw_every, served, dict(record.exponents))


def _definition(served: Served, files: Files | None) -> model_pb2.Definition:
    definition = model_pb2.Definition(
        seed=served.rounding.seed,
        mode=mode_number(served.rounding.mode),
        redraw_every=served.rounding.redraw_every,
        format=format_number(served.rounding.format),
        files=model_files_of(files),
        layout=layout_message(served.layout),
    )
    for entry in served.entries:
        rounded = entry.dtype == served.rounding.dtype or entry.name in served.rounding.exponents
        definition.tensors.add(
            name=entry.name,
            shape=entry.shape,
            dtype=dtype_number(torch.float32 if rounded else entry.dtype),
            rounded=rounded,
            aliases=entry.unchanged.aliases,
            exponent=entry.exponent,
        )
    return definition


def write_model(
    folder: str | os.PathLike[str],
    served: Served,
    files: Files | None,
    stream: Stream,
    part_size: str | int,
) -> None:
    """Through the executable, so that it has the very bytes that `unstick pull` writes."""
    header = _definition(served, files).SerializeToString()
    if os.fspath(folder).endswith(".safetensors"):
        raise RefusedError(f"save_pretrained writes a folder, and {folder} names a file")
    command = [find_executable(), "save", f"--step={served.step}", f"--part-size={part_size}"]
    with tempfile.TemporaryFile() as errors:
        with (
            contextlib.suppress(BrokenPipeError),
            subprocess.Popen(
                [*command, "--", folder], stdin=subprocess.PIPE, stderr=errors
            ) as writer,
        ):
            assert writer.stdin is not None
            writer.stdin.write(len(header).to_bytes(8, "little") + header)
            for _, tensor in stream:
                writer.stdin.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
        if writer.wait() != 0:
            errors.seek(0)
            said = errors.read().decode(errors="replace").removeprefix("unstick: ").strip()
            said = re.sub(
                r" \((see `unstick save|--overwrite).*\)$", "", said
            )  # Not for this caller.
            said = said.replace("--part-size", "part_size, such as 5GB or a number of bytes")
            raise RefusedError(f"cannot save the model: {said or f'exit {writer.returncode}'}")
