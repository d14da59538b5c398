"""Quantities as people write them: 2%, 20m, 10GB."""

import math
import re

from abreast.common.errors import UsageError

_SECONDS = {
    **dict.fromkeys(("ns", "nsec", "nsecs", "nanosecond", "nanoseconds"), 1e-9),
    **dict.fromkeys(("us", "µs", "μs", "usec", "usecs", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ms", "msec", "msecs", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hr", "hour", "hours"), 3600.0),
}
_BYTES = {"b": 1.0, "byte": 1.0, "bytes": 1.0} | {
    prefix + suffix: float(base**power)
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_QUANTITY = r"\s*((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*([^\d\s.]*)\s*"


def _parse(given: object, factors: dict[str, float], name: str, example: str) -> float:
    match = re.fullmatch(_QUANTITY, str(given).lower())
    value = float(match[1]) * factors.get(match[2], math.nan) if match else math.nan
    if not 0 < value < math.inf:
        raise UsageError(f"{name} cannot be {given!r}. Give a positive amount, such as {example}.")
    return value


def parse_fraction(given: float | str, name: str = "threshold") -> float:
    """Parse `2%` or `0.02`. A bare 2 is refused, because it could mean either 2% or 200%."""
    value = _parse(given, {"": 1.0, "%": 0.01}, name, "2% or 0.02")
    if value >= 1 and "%" not in str(given):
        raise UsageError(f"{name} {given} is ambiguous. Write {value:g}% or {value * 100:g}%.")
    return value


def parse_duration(given: float | str, name: str) -> float:
    """Parse `90`, `90s`, `20m` or `1h` into seconds."""
    return _parse(given, {**_SECONDS, "": 1.0, "m": 60.0}, name, "90s, 20m or 1h")


def parse_size(given: float | str, name: str) -> int:
    """Parse `500MB` or `20GiB` into bytes."""
    return int(_parse(given, _BYTES, name, "500MB or 20GB"))


def parse_cores(given: str, name: str) -> list[int]:
    """Parse a list of cores such as `0-3,8`, as taskset and the kernel write it."""
    numbers: set[int] = set()
    for part in filter(None, given.split(",")):
        match = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if not match or not (span := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise UsageError(f"{name} cannot be {given!r}. Give the cores' numbers, such as 0-3,8.")
        numbers.update(span)
    return sorted(numbers)


def normalise(value: float, unit: str) -> tuple[float, str]:
    """Convert a time to seconds or a size to bytes, and return it with its unit. Other units pass unchanged."""
    for factors, standard in ((_SECONDS, "s"), (_BYTES, "B")):
        if factor := factors.get(unit.strip().lower()):
            return value * factor, standard
    return value, unit


def is_rate(unit: str) -> bool:
    """Return whether a unit is an amount per time, such as `items/s`, `tokens per second` or `fps`."""
    *amount, last_word = re.split(r"\s*/\s*|[\s_]per[\s_]", unit.strip().lower())
    if amount:
        return any(word in _SECONDS for word in [*amount[1:], last_word]) and amount[0] not in _SECONDS
    return bool(re.fullmatch(r"[fiqrt]ps|iops|[kmgtp]?(hz|flops|bps)", last_word))
