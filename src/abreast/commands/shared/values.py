"""Checks the values of options, which come from the command line, from Python or from a config file."""

import contextlib
import reprlib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from abreast.common.errors import UsageError
from abreast.worker.api import bounded_list

# Numbers in this range can be multiplied and divided without overflow. It also excludes infinity and NaN.
_Positive = Annotated[float, msgspec.Meta(ge=1e-99, le=1e99)]


def single_value(value: Any, name: str) -> str:
    """Return a single word, number or path as text. `name` is the option's, for the error message."""
    if isinstance(value, bool) or not isinstance(value, (str, int, float, Path)):
        raise UsageError(f"{name} cannot be {reprlib.repr(value)}. Give one value.")
    return str(value)


def words(value: Any, name: str) -> list[str]:
    """Return the distinct words of a list, of a text with commas, or of a list of such texts."""
    items = bounded_list(value, name) if isinstance(value, (list, tuple, range)) else [value]
    all_words = [word.strip() for item in items for word in single_value(item, name).split(",") if word.strip()]
    if not all_words:
        raise UsageError(f"Give at least one {name}.")
    return list(dict.fromkeys(all_words))


def count(value: Any, name: str, least: int = 1, most: int = 10**9) -> int:
    """Return a whole number in this range, which may be given as text."""
    in_range = Annotated[int, msgspec.Meta(ge=least, le=most)]
    return int(_number(value, in_range, name, f"a whole number from {least} to {most:,}"))


def positive(value: Any, name: str) -> float:
    """Return a number above zero, which may be given as text."""
    return _number(value, _Positive, name, "a number above zero")


def _number(value: Any, number_type: object, name: str, description: str) -> float:
    text = single_value(value, name).strip()
    for parse in (int, float):  # msgspec's own parser follows JSON, which has no `.5` or `08`.
        with contextlib.suppress(ValueError, msgspec.ValidationError):
            number: float = msgspec.convert(parse(text), number_type)
            return number
    raise UsageError(f"{name} cannot be {text!r}. Give {description}.")
