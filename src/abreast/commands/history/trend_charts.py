"""A history's trends as the page draws them."""

import itertools
import statistics
from typing import Any

from abreast.commands.history.details import History, Trend, when
from abreast.reporting import numbers
from abreast.results.metrics import MEMORY_FLOOR, spec_of

_MOST_POINTS = 600
_BESIDE_A_STEP = 15


def drawn(history: History) -> dict[str, Any] | None:
    """Those with the latest steps come first. Memory that is too little to read is left out."""
    latest = {
        (own["machine"], own["id"], own["metric"]): place for place, own in enumerate(reversed(history.changes), 1)
    }
    trends = [own for own in history.trends if own["metric"] != "peak_memory" or max(own["values"]) > MEMORY_FLOOR]
    trends.sort(key=lambda own: -latest.get((own["machine"], own["id"], own["metric"]), 0))
    has_machines = len({own["machine"] for own in trends}) > 1
    moments = [[when(own) + "+edits" * own["uncommitted"], own["started"][:10]] for own in history.timeline]
    return {"moments": moments, "each": [_drawn(own, has_machines) for own in trends]} if trends else None


def _drawn(trend: Trend, has_machines: bool) -> dict[str, Any]:
    """A long one is thinned, but not near its steps or its end."""
    values, moments, bounds = trend["values"], trend["moments"], [0, *trend["steps"], len(trend["values"])]
    factor, unit = numbers.scale(values[-1], trend["unit"])
    kept = set(range(0, len(values), 1 + len(values) // _MOST_POINTS))
    kept |= {
        n for bound in bounds for n in range(max(0, bound - _BESIDE_A_STEP), min(len(values), bound + _BESIDE_A_STEP))
    }
    name = spec_of(trend["metric"]).label
    return {
        "name": ", ".join([trend["id"], name, *[trend["machine"]] * has_machines]),
        "axis": f"{name} ({unit})" if unit else name,
        "x": [moments[n] for n in sorted(kept)],
        "y": [float(f"{values[n] / factor:.4g}") for n in sorted(kept)],
        "levels": [
            [moments[start], moments[end - 1], statistics.median(values[start:end]) / factor]
            for start, end in itertools.pairwise(bounds)
        ],
    }
