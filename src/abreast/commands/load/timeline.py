"""How a window went over time, from the client's ticks and the server's readings."""

import itertools
import time
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from abreast.commands.load.client.driver import StopMode, Tick, Watcher
from abreast.commands.load.prometheus import KV_CACHE_USAGE, RUNNING, WAITING
from abreast.commands.load.server_metrics import ServerReading
from abreast.results.row import Timeline

_MAX_STEPS = 60


class _Moment(NamedTuple):
    time: float  # on the wall clock
    tick: Tick


class TickRecorder:
    """Wraps a watcher, and keeps the ticks that it gets."""

    def __init__(self, watch: Watcher) -> None:
        self._watch = watch
        self._moments: list[_Moment] = []

    def __call__(self, tick: Tick) -> StopMode | None:
        now = time.time()
        if not self._moments or tick.seconds < self._moments[-1].tick.seconds:  # The window has started again.
            self._moments = [_Moment(now - tick.seconds, Tick())]
        self._moments.append(_Moment(now, tick))
        return self._watch(tick)

    def timeline(self, readings: Sequence[ServerReading], began: float, ended: float) -> Timeline | None:
        """Return the timeline, or None for a window that was too short. It was counted from `began` to `ended`."""
        moments = self._moments
        if len(moments) < 3:
            return None
        last = len(moments) - 1
        step_count = min(_MAX_STEPS, last)
        steps = list(itertools.pairwise(moments[index * last // step_count] for index in range(step_count + 1)))
        figures = [_client_figures(start, end) | _server_figures(readings, start, end) for start, end in steps]
        names = dict.fromkeys(name for step in figures for name in step)
        origin = moments[0].time
        return Timeline(
            seconds=[_rounded((start.time + end.time) / 2 - origin) for start, end in steps],
            series={name: [_rounded(step[name]) if name in step else None for step in figures] for name in names},
            counted=[_rounded(max(0.0, began - origin)), _rounded(ended - origin)],
        )


def _client_figures(start: _Moment, end: _Moment) -> dict[str, float]:
    """Return the mean latencies of the counted requests that ended between two moments."""
    completed = end.tick.completed - start.tick.completed
    sums = {"ttft": end.tick.ttft_sum - start.tick.ttft_sum, "e2e": end.tick.e2e_sum - start.tick.e2e_sum}
    return {name: total / completed for name, total in sums.items() if completed > 0 and total > 0}


def _server_figures(readings: Sequence[ServerReading], start: _Moment, end: _Moment) -> dict[str, float]:
    inside = [reading.figures for reading in readings if start.time <= reading.time < end.time]
    by_name = {name: [each[name] for each in inside if name in each] for name in (RUNNING, WAITING, KV_CACHE_USAGE)}
    return {name: fmean(values) for name, values in by_name.items() if values}


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
