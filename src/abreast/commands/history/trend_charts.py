"""Prepares a history's trends for the charts of the HTML page."""

import itertools
import statistics
from typing import Any

from abreast.commands.history.details import History, TimelinePoint, Trend, commit_or_date, date_of
from abreast.reporting import numbers
from abreast.results.metrics import spec_of

_MAX_POINTS = 600  # A longer trend is thinned, to keep the page small.
_RUNS_BESIDE_STEP = 15  # So many runs on each side of a step are never thinned out.


def chart_data(history: History) -> dict[str, Any] | None:
    """Return what the page's script draws. The trends with the latest steps come first."""
    trends = [trend for trend in history.trends if _is_measurable(trend)]
    if not trends:
        return None
    recency = {
        (change["machine"], change["id"], change["metric"]): rank
        for rank, change in enumerate(reversed(history.changes), 1)
    }
    trends.sort(key=lambda trend: -recency.get((trend["machine"], trend["id"], trend["metric"]), 0))
    has_several_machines = len({trend["machine"] for trend in trends}) > 1
    return {
        "moments": [[_axis_label(point), date_of(point)] for point in history.timeline],
        "each": [_chart(trend, history.timeline, has_several_machines) for trend in trends],
    }


def _is_measurable(trend: Trend) -> bool:
    """Return False for a trend that never rises above its metric's floor, such as a few bytes of memory."""
    floor = spec_of(trend["metric"]).floor
    return not floor or max(trend["values"]) > floor


def _axis_label(point: TimelinePoint) -> str:
    return f"{commit_or_date(point)}+edits" if point["uncommitted"] else commit_or_date(point)


def _chart(trend: Trend, timeline: list[TimelinePoint], has_several_machines: bool) -> dict[str, Any]:
    values, moments = trend["values"], trend["moments"]
    bounds = [0, *trend["steps"], len(values)]
    shown = _shown_positions(len(values), bounds)
    factor, unit = numbers.scale(values[-1], trend["unit"])
    label = spec_of(trend["metric"]).label
    name = f"{trend['id']}, {label}"
    if has_several_machines:
        name += f", {trend['machine']}"
    return {
        "name": name,
        "axis": f"{label} ({unit})" if unit else label,
        "x": [moments[position] for position in shown],
        "y": [float(f"{values[position] / factor:.4g}") for position in shown],
        "levels": [
            [moments[start], moments[end - 1], statistics.median(values[start:end]) / factor]
            for start, end in itertools.pairwise(bounds)
        ],
        "steps": [[moments[step], _axis_label(timeline[moments[step]])] for step in trend["steps"]],
    }


def _shown_positions(count: int, bounds: list[int]) -> list[int]:
    """Return the positions to draw. A long trend is thinned, but not near its steps or its ends."""
    shown = set(range(0, count, 1 + count // _MAX_POINTS))
    for bound in bounds:
        shown.update(range(max(0, bound - _RUNS_BESIDE_STEP), min(count, bound + _RUNS_BESIDE_STEP)))
    return sorted(shown)
