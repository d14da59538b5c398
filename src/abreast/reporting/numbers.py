"""Numbers as people read them, with no more digits than the noise supports."""

import math
from collections.abc import Sequence

from abreast.results.row import Metric, figure

_TIMES = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_SIZES = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B"))
_COUNTS = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))


def significant(value: float, digits: int = 3) -> str:
    rounded = float(f"{value:.{digits}g}")
    if rounded and not 1e-3 <= abs(rounded) < 1e9:
        return f"{value:.{digits}g}"
    return f"{rounded:,.{decimals(rounded, digits)}f}"


def decimals(value: float, digits: int = 3) -> int:
    """The places after the point that show so many digits."""
    return max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0


def supported_digits(metric: Metric) -> int:
    """Two where the third would be a thirtieth of the figure's uncertainty or less."""
    value = figure(metric) or 0
    margin = relative_margin(metric)
    if margin is None and metric.get("calls", 0) > 1 and value:
        margin = 2 * metric.get("stdev", 0) / abs(value) / math.sqrt(metric["calls"])
    return 2 if margin and value and margin * abs(value) >= 30 * 10 ** (math.floor(math.log10(abs(value))) - 2) else 3


def scale(value: float, unit: str) -> tuple[float, str]:
    """The multiple of the unit that suits the value, and its name."""
    scales = {"s": _TIMES, "B": _SIZES}.get(unit, ((1.0, "" if unit == "unit" else unit),))
    return next((scale for scale in scales if abs(value) >= scale[0] * 0.9995), scales[-1])


def quantity(value: float, unit: str, digits: int = 3) -> str:
    if unit == "items/s":
        factor, prefix = next((scale for scale in _COUNTS if abs(value) >= scale[0] * 0.9995), _COUNTS[-1])
        return f"{significant(value / factor, digits)} {prefix}/s"
    value = 0.0 if unit == "s" and 0 < value < 1.1e-12 else value  # what a mean of zeros is raised to
    factor, name = scale(value, unit)
    is_count = factor == 1 and unit != "s" and float(value).is_integer() and abs(value) < 1e9
    return f"{f'{value:,.0f}' if is_count else significant(value / factor, digits)} {name}".strip()


def percent(fraction: float) -> str:
    return f"{fraction * 100:.3g}%" if fraction < 9 else f"{fraction * 100:.0f}%"


def change(ratio: float, interval: Sequence[float] | None) -> str:
    """`+6.4% ±1.1%`, or `3.20× ±0.05` for a large one. An interval that leans to one side is given by its ends."""
    low, high = interval if interval and interval[1] - interval[0] < max(1.0, ratio) * 20 else (math.inf, math.inf)
    margin = (high - low) / 2
    if ratio >= 1.995 or 0 < ratio < 0.0995:
        places = decimals(ratio)
        places = min(places, decimals(margin, 2)) if 0 < margin < math.inf else places
        texts = [f"{value:.{places}f}×" for value in (ratio, low, high)]
        arm = f"{max(margin, 10**-places):.{places}f}"
    else:
        places = int(margin < 0.05)
        texts = [
            f"{round((value - 1) * 100, places) + 0:+.{places}f}%".replace("-", "−") for value in (ratio, low, high)
        ]
        arm = f"{max(margin * 100, 0.1):.{places}f}%"
    if math.isnan(margin):
        return f"{texts[0]} ±?"
    leans = low > 0 and high - ratio > 1.3 * (ratio - low) > 0 and high > 1.2 * low
    return f"{texts[0]} ({texts[1]} to {texts[2]})" if leans else f"{texts[0]} ±{arm}"


def relative_margin(metric: Metric) -> float | None:
    """How well the mean is known."""
    interval, mean = metric.get("mean_interval"), metric.get("mean")
    return (interval[1] - interval[0]) / 2 / mean if interval and mean else None


def spread(margin: float) -> str:
    return f"±{margin:.{1 if margin < 0.05 else 0}%}" if margin < 1 else "±?"


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"
