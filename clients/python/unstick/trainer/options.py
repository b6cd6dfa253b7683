"""What `attach` and `attach_masters` can be told."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Literal, TypedDict, get_args

from torch.distributed import ProcessGroup

from unstick._fp8 import check_exponents
from unstick._model_files import Files
from unstick.credentials import Credentials
from unstick.errors import RefusedError
from unstick.layout import SavedTensor
from unstick.records import Format, Mode

LoraForm = Literal["adapter", "merged"]


class Keywords(TypedDict, total=False):
    """The fields of `Options`, as keyword arguments."""

    address: str | None
    run: str
    seed: int | None
    mode: Mode | None
    redraw_every: int | None
    keep: Sequence[str] | None
    format: Format | None
    quantize: Sequence[str] | None
    exponents: Mapping[str, int] | None
    afresh: bool
    files: Files | None
    layout: Sequence[SavedTensor] | None
    keep_inputs: Sequence[str]
    lora: LoraForm | None
    publish_every: int | None
    max_ahead: int | None
    overlap: bool
    timeout: float
    listen: str | None
    http: str | None
    insecure: bool
    credentials: Credentials | None
    process_group: ProcessGroup | None


@dataclass(frozen=True)
class Options:
    address: str | None = None
    run: str = "default"
    seed: int | None = None
    mode: Mode | None = None
    redraw_every: int | None = None
    keep: Sequence[str] | None = None
    afresh: bool = False
    files: Files | None = None
    publish_every: int | None = 1
    max_ahead: int | None = None
    overlap: bool = False
    timeout: float = 120.0
    listen: str | None = None
    insecure: bool = False
    process_group: ProcessGroup | None = None
    http: str | None = None
    credentials: Credentials | None = None
    layout: Sequence[SavedTensor] | None = None
    keep_inputs: Sequence[str] = ()
    lora: LoraForm | None = None
    format: Format | None = None
    quantize: Sequence[str] | None = None
    exponents: Mapping[str, int] | None = None

    def __post_init__(self) -> None:
        for name, least in {
            "seed": 0,
            "redraw_every": 1,
            "publish_every": 1,
            "max_ahead": 0,
        }.items():
            if (value := getattr(self, name)) is not None:
                check_count(name, value, least)
        check_seconds("timeout", self.timeout)
        if not isinstance(self.http, str | None):
            raise RefusedError(f"http must be HOST:PORT, not {self.http!r}")
        if self.mode not in (None, *get_args(Mode)):
            raise RefusedError(f"mode must be one of {get_args(Mode)}, not {self.mode!r}")
        if self.lora not in (None, *get_args(LoraForm)):
            raise RefusedError(f"lora must be one of {get_args(LoraForm)}, not {self.lora!r}")
        if self.format not in (None, *get_args(Format)):
            raise RefusedError(f"format must be one of {get_args(Format)}, not {self.format!r}")
        check_exponents(self.exponents or {})
        for name in ("keep", "keep_inputs", "quantize"):
            patterns = getattr(self, name)
            if (
                not isinstance(patterns or (), Collection)
                or isinstance(patterns, str)
                or not all(isinstance(p, str) for p in patterns or ())
            ):
                raise RefusedError(f"{name} must be a list of patterns, not {patterns!r}")
        if not isinstance(self.credentials, Credentials | None):
            raise RefusedError("credentials must be an unstick.Credentials")
        if self.insecure:
            lenient = replace(self.credentials or Credentials(), insecure=True)
            object.__setattr__(self, "credentials", lenient)


def options_of(keywords: Keywords) -> Options:
    known = [field.name for field in fields(Options)]
    if unknown := sorted(set(keywords) - set(known)):
        raise RefusedError(f"there is no option {unknown[0]!r}; there are {', '.join(known)}")
    return Options(**keywords)


def check_count(what: str, value: object, least: int = 0) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or not least <= value < 1 << 64:
        raise RefusedError(f"{what} must be a whole number, {least} or more, not {value!r}")
    return value


def check_seconds(what: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise RefusedError(f"{what} must be a number of seconds, not {value!r}")
    return value
