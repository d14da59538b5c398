"""Numbers as people read them, with no more digits than the noise supports."""

import math

from abreast.results.run import Metric

_TIMES = ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
_SIZES = ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"), (1, "B"))
_COUNTS = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1.0, ""))


def figure(metric: Metric) -> float:
    return metric["mean"] if "mean" in metric else metric["value"]


def three_digits(value: float) -> str:
    rounded = float(f"{value:.3g}")
    if rounded and not 1e-3 <= abs(rounded) < 1e6:
        return f"{value:.3g}"
    return f"{rounded:.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}" if rounded else "0"


def quantity(value: float, unit: str) -> str:
    scales = {"s": _TIMES, "B": _SIZES, "items/s": _COUNTS}.get(unit)
    if scales is None:
        return f"{three_digits(value)} {'' if unit == 'unit' else unit}".strip()
    factor, name = next((scale for scale in scales if abs(value) >= scale[0] * 0.9995), scales[-1])
    return f"{three_digits(value / factor)} {name}" + ("/s" if unit == "items/s" else "")


def percent(fraction: float) -> str:
    return f"{fraction * 100:.3g}%" if fraction < 9 else f"{fraction * 100:.0f}%"


def change(metric: Metric) -> str:
    """`+6.4% ±1.1%`, or `3.20× ±0.05` for a large one."""
    ratio, interval = metric["ratio"], metric["interval"]
    if ratio is None:
        return ""
    margin = (interval[1] - interval[0]) / 2 if interval else None
    if margin is not None and margin > max(1.0, ratio) * 10:
        margin = None
    if ratio >= 2 or 0 < ratio < 0.1:
        places = max(0, 2 - math.floor(math.log10(ratio)))
        if margin:
            places = min(places, max(0, 1 - math.floor(math.log10(margin))))
        return f"{ratio:.{places}f}× ±{'?' if margin is None else f'{margin:.{places}f}'}"
    places = 1 if margin is not None and margin < 0.05 else 0
    text = f"{round((ratio - 1) * 100, places) + 0:+.{places}f}%".replace("-", "−")
    return f"{text} ±{'?' if margin is None else f'{margin * 100:.{places}f}%'}"


def spread(metric: Metric) -> str:
    """How well the mean is known."""
    interval = metric.get("mean_interval")
    margin = (interval[1] - interval[0]) / 2 / metric["mean"] if interval else math.inf
    return f"±{margin:.{1 if margin < 0.05 else 0}%}" if margin < 1 else "±?"


def count(number: int, singular: str, plural: str = "") -> str:
    return f"{number:,} {singular if number == 1 else plural or singular + 's'}"
