"""Options as they come from the command line, from Python or from a config."""

import re
import reprlib
from pathlib import Path
from typing import Any

from abreast.common.errors import UsageError
from abreast.worker.api import listed


def one(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, (str, int, float, Path)):
        raise UsageError(f"{name} cannot be {reprlib.repr(value)}. Give one value.")
    return str(value)


def words(value: Any, name: str) -> list[str]:
    """From a list, from text with commas, or both."""
    items = listed(value, name) if isinstance(value, (list, tuple, range)) else [value]
    if not (found := [word.strip() for item in items for word in one(item, name).split(",") if word.strip()]):
        raise UsageError(f"Give at least one {name}.")
    return list(dict.fromkeys(found))


def count(value: Any, name: str, least: int = 1, most: int = 10**9) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text := one(value, name).strip()) or not least <= int(text) <= most:
        raise UsageError(f"{name} cannot be {text!r}. Give a whole number from {least} to {most:,}.")
    return int(text)


def positive(value: Any, name: str) -> float:
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d\d?)?", text := one(value, name).strip()) or not float(text):
        raise UsageError(f"{name} cannot be {text!r}. Give a number above zero.")
    return float(text)
