"""Numbers as people read them, with no more digits than the noise supports."""

import math
from collections.abc import Sequence

from abreast.results.row import Metric, main_value

_TIMES = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_SIZES = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B"))
_COUNTS = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))
_ROUNDS_UP_TO_ONE = 0.9995  # With three digits, 999.6 ms is shown as 1.00 s.
_ZERO_SECONDS = 1.1e-12  # `summaries.time_metric` raises a time of zero to just under this.

# A ratio that rounds to 2 or more, or to under 0.1, is easier to read as a factor than as a percentage.
_LARGE_RATIO = 1.995
_SMALL_RATIO = 0.0995
_SMALL_MARGIN = 0.05  # A percentage that is known more closely than this gets a decimal.
_USELESS_WIDTH = 20  # An interval that is so many times as wide as its ratio says nothing.
# An interval is too skewed for `±` if its upper arm is so many times its lower arm, and its ends are so far apart.
_SKEWED_ARMS = 1.3
_SKEWED_ENDS = 1.2
_NOISE_TO_LAST_DIGIT = 30  # The third digit is dropped if the margin is so many times its place value.


def significant(value: float, digits: int = 3) -> str:
    """Format a number with so many significant digits. Only very large and very small ones get an exponent."""
    rounded = float(f"{value:.{digits}g}")
    if rounded and not 1e-3 <= abs(rounded) < 1e9:
        return f"{value:.{digits}g}"
    return f"{rounded:,.{decimals(rounded, digits)}f}"


def decimals(value: float, digits: int = 3) -> int:
    """Return how many decimal places show so many significant digits."""
    return max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0


def supported_digits(metric: Metric) -> int:
    """Return how many digits to show: three, or two if the third would be lost in the noise."""
    value = abs(main_value(metric) or 0)
    if not value:
        return 3
    margin = relative_margin(metric)
    if margin is None and metric.get("calls", 0) > 1:
        margin = 2 * metric.get("stdev", 0) / value / math.sqrt(metric["calls"])  # two standard errors
    third_digit = 10 ** (math.floor(math.log10(value)) - 2)
    return 2 if margin and margin * value >= _NOISE_TO_LAST_DIGIT * third_digit else 3


def scale(value: float, unit: str) -> tuple[float, str]:
    """Return the multiple of the unit that suits the value, and its name, such as `(1e-3, "ms")`."""
    if unit == "s":
        return _largest_scale(value, _TIMES)
    if unit == "B":
        return _largest_scale(value, _SIZES)
    return 1.0, "" if unit == "unit" else unit


def _largest_scale(value: float, scales: Sequence[tuple[float, str]]) -> tuple[float, str]:
    return next(((factor, name) for factor, name in scales if abs(value) >= factor * _ROUNDS_UP_TO_ONE), scales[-1])


def quantity(value: float, unit: str, digits: int = 3) -> str:
    """Format a value with a suitable multiple of its unit, such as `41.0 µs`."""
    if unit == "items/s":
        factor, prefix = _largest_scale(value, _COUNTS)
        return f"{significant(value / factor, digits)} {prefix}/s"
    if unit == "s" and 0 < value < _ZERO_SECONDS:
        value = 0.0
    factor, name = scale(value, unit)
    is_count = factor == 1 and unit != "s" and float(value).is_integer() and abs(value) < 1e9
    number = f"{value:,.0f}" if is_count else significant(value / factor, digits)
    return f"{number} {name}".strip()


def percent(fraction: float) -> str:
    """Format a fraction as a percentage with up to three digits. A large one is given whole, with no exponent."""
    return f"{fraction * 100:.3g}%" if fraction < 9 else f"{fraction * 100:.0f}%"


def change(ratio: float, interval: Sequence[float] | None) -> str:
    """Format a ratio as `+6.4% ±1.1%`, or a large one as `3.20× ±0.05`. A skewed interval is given by its ends."""
    is_factor = ratio >= _LARGE_RATIO or 0 < ratio < _SMALL_RATIO
    as_text = _as_factor if is_factor else _as_percent_change
    if not (interval and interval[1] - interval[0] < max(1.0, ratio) * _USELESS_WIDTH):
        return f"{as_text(ratio, decimals(ratio) if is_factor else 0)} ±?"

    low, high = interval
    margin = (high - low) / 2
    if is_factor:
        places = min(decimals(ratio), decimals(margin, 2)) if margin > 0 else decimals(ratio)
        margin_text = f"{max(margin, 10**-places):.{places}f}"
    else:
        places = 1 if margin < _SMALL_MARGIN else 0
        margin_text = f"{max(margin * 100, 0.1):.{places}f}%"
    if low > 0 and high - ratio > _SKEWED_ARMS * (ratio - low) > 0 and high > _SKEWED_ENDS * low:
        return f"{as_text(ratio, places)} ({as_text(low, places)} to {as_text(high, places)})"
    return f"{as_text(ratio, places)} ±{margin_text}"


def _as_factor(ratio: float, places: int) -> str:
    return f"{ratio:.{places}f}×"


def _as_percent_change(ratio: float, places: int) -> str:
    return f"{(ratio - 1) * 100:+z.{places}f}%".replace("-", "−")  # `z` turns -0.0 into 0.0.


def relative_margin(metric: Metric) -> float | None:
    """Return half the width of the mean's interval, as a fraction of the mean."""
    interval = metric.get("mean_interval")
    mean = metric.get("mean")
    return (interval[1] - interval[0]) / 2 / mean if interval and mean else None


def spread(margin: float) -> str:
    """Format a relative margin, such as `±1.2%`."""
    if margin < _SMALL_MARGIN:
        return f"±{margin:.1%}"
    return f"±{margin:.0%}" if margin < 1 else "±?"


def count(number: int, singular: str, plural: str = "") -> str:
    """Format a number with its noun, such as `1 case` or `2 cases`."""
    noun = singular if number == 1 else plural or f"{singular}s"
    return f"{number:,} {noun}"
