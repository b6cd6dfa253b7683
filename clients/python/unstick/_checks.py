"""Checks of arguments, which protobuf would refuse without naming them."""

import numbers
import operator
from typing import SupportsIndex

from unstick.errors import RefusedError

_LONGEST_WAIT = 30 * 24 * 3600


def whole(what: str, value: SupportsIndex, *, least: int = 0, bits: int = 64) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = -1
    if not least <= number < 1 << bits:
        raise RefusedError(
            f"{what} must be a whole number from {least} to 2^{bits} - 1, not {value!r}"
        )
    return number


def seconds(what: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= _LONGEST_WAIT:
        raise RefusedError(f"{what} must be from 0 to {_LONGEST_WAIT} seconds, not {value!r}")
    return float(value)


def share(what: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise RefusedError(f"{what} must be from 0 to below 1, not {value!r}")
    return float(value)


def text(what: str, value: object) -> str:
    if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
        raise RefusedError(f"{what} must be a string that UTF-8 can encode, not {value!r}")
    return value


def texts(what: str, values: object) -> list[str]:
    """A lone string is refused: taken as a sequence, "a*" would hold the pattern "*"."""
    if not isinstance(values, list | tuple | set | frozenset):
        raise RefusedError(f"{what} must be a list of strings, not {values!r}")
    return [text(what, value) for value in values]
