"""Turns an index into a history's rows, trends and changes."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from abreast.commands.history import steps, tuning
from abreast.commands.history.details import Change, Trend
from abreast.commands.history.figures import SeriesKey
from abreast.commands.history.index import Index, IndexEntry
from abreast.commands.history.steps import ChangePoint, Series
from abreast.common.digests import digest_bytes
from abreast.common.errors import UsageError
from abreast.common.files import write_atomically
from abreast.common.names import CaseId
from abreast.results import statistics
from abreast.results.facts import FactDifference, short_revision
from abreast.results.metrics import SIGNS, spec_of
from abreast.results.row import Metric, Row, add_note, new_metric, new_row

logger = logging.getLogger(__name__)


class Trends(NamedTuple):
    rows: list[Row]  # one for each case on each machine
    trends: list[Trend]
    changes: list[Change]  # the latest first


class _TimeSeries(NamedTuple):
    key: SeriesKey
    moments: NDArray[np.int32]  # the position of each value's run among the entries
    values: Series


def find_trends(
    index: Index, entries: Sequence[IndexEntry], select: Sequence[str], threshold: float, steps_file: Path
) -> Trends:
    """Return the trends of the selected cases over the entries, which are in order. `steps_file` caches the steps."""
    all_series = list(_split_into_series(index, entries))
    # All series share the risk, so that a step does not come and go with -k. Their number is rounded up to a power of
    # two, so that a new case seldom changes the risk and with it the cached steps.
    risk = statistics.FALSE_ALARM_RATE / 2 ** math.ceil(math.log2(len(all_series)))
    finder = _CachedStepFinder(steps_file, threshold, risk)
    rows: dict[tuple[str, str], Row] = {}
    trends = []
    changes: list[tuple[int, Change]] = []
    selected = _select(all_series, select)
    for series in selected:
        key = series.key
        change_points = finder.find(series)
        positions = [step.position for step in change_points]
        if (key.machine, key.id) not in rows:
            case = CaseId.parse(key.id).name
            rows[key.machine, key.id] = new_row(key.id, {}, case=case, variant=key.machine, threshold=threshold)
        rows[key.machine, key.id]["metrics"][key.metric] = _present_level(series, positions)
        trends.append(_trend(series, positions))
        changes += [(int(series.moments[step.position]), _change(series, step, entries)) for step in change_points]
    finder.save(keep_unused=bool(select))
    for row_key, commit in _discontinued(selected, entries).items():
        add_note(rows[row_key], "last-measured", f"This case was last measured at {short_revision(commit)}.")
    changes.sort(key=lambda pair: -pair[0])
    return Trends(list(rows.values()), trends, [change for _, change in changes])


class _CachedStepFinder:
    """Finds the steps of a series, unless a file has them from an earlier search of the same values."""

    def __init__(self, file: Path, threshold: float, risk: float) -> None:
        self._file = file
        self._threshold = threshold
        self._risk = risk
        self._cached: dict[str, list[ChangePoint]] = {}
        self._used: dict[str, list[ChangePoint]] = {}
        with contextlib.suppress(OSError, ValueError):
            self._cached = msgspec.json.decode(file.read_bytes(), type=dict[str, list[ChangePoint]])

    def find(self, series: _TimeSeries) -> list[ChangePoint]:
        cache_key = f"{digest_bytes(series.values.tobytes())} {series.key.metric} {self._threshold} {self._risk}"
        self._used[cache_key] = self._cached[cache_key] if cache_key in self._cached else self._search(series)
        return self._used[cache_key]

    def _search(self, series: _TimeSeries) -> list[ChangePoint]:
        key = series.key
        logger.debug("Searching %d runs for steps in the %s of %s.", len(series.values), key.metric, key.id)
        floor = spec_of(key.metric).floor
        change_points = steps.find(np.maximum(series.values, floor), self._threshold, self._risk)
        return [step for step in change_points if abs(step.after - step.before) > floor]

    def save(self, keep_unused: bool) -> None:
        content = self._cached | self._used if keep_unused else self._used
        if content != self._cached:
            with contextlib.suppress(OSError):
                write_atomically(self._file, msgspec.json.encode(content))


def _split_into_series(index: Index, entries: Sequence[IndexEntry]) -> Iterator[_TimeSeries]:
    keys, new_numbers = _name_by_work(index.keys)
    key_numbers = new_numbers[np.concatenate([index.series[entry.figures] for entry in entries])]
    values = np.concatenate([index.values[entry.figures] for entry in entries])
    sizes = [entry.figures.stop - entry.figures.start for entry in entries]
    moments = np.repeat(np.arange(len(entries), dtype=np.int32), sizes)
    narrow_numbers = key_numbers.astype(np.min_scalar_type(len(keys)))  # These sort faster.
    order = np.argsort(narrow_numbers, kind="stable")
    for key, members in zip(keys, np.split(order, np.cumsum(np.bincount(key_numbers))), strict=False):
        if len(members):
            yield _TimeSeries(key, moments[members], values[members])


def _name_by_work(keys: Sequence[SeriesKey]) -> tuple[list[SeriesKey], NDArray[np.int32]]:
    """Return the keys of the series to show, and for each of `keys` the number of its series.

    A case whose work has changed gets a series for each version of it. Otherwise, runs that do not record their work
    join those that do.
    """
    works: defaultdict[tuple[str, str], set[str]] = defaultdict(set)
    for key in keys:
        if key.work:
            works[key.machine, key.id].add(key.work)
    numbers: dict[SeriesKey, int] = {}
    new_numbers = []
    for key in keys:
        name = f"{key.id} {key.work}".strip() if len(works[key.machine, key.id]) > 1 else key.id
        new_numbers.append(numbers.setdefault(key._replace(id=name, work=""), len(numbers)))
    return list(numbers), np.array(new_numbers, np.int32)


def _select(all_series: list[_TimeSeries], select: Sequence[str]) -> list[_TimeSeries]:
    for text in select:
        if not any(text in series.key.id for series in all_series):
            raise UsageError(f"-k {text!r} selects no case.")
    return [series for series in all_series if not select or any(text in series.key.id for text in select)]


def _present_level(series: _TimeSeries, step_positions: list[int]) -> Metric:
    """Return a metric whose value is the present level, and whose ratio is that over the first level."""
    key, _, values = series
    count = min(tuning.PRESENT_LEVEL_RUNS, max(1, math.isqrt(len(values))))
    first = float(np.median(values[: min([count, *step_positions])]))
    last = float(np.median(values[max([len(values) - count, *step_positions]) :]))
    metric = new_metric(key.metric, unit=key.unit, better=key.better, value=last, runs=len(values))
    if len(values) > 1 and min(first, last) > 0:
        metric["ratio"] = last / first
    return metric


def _trend(series: _TimeSeries, step_positions: list[int]) -> Trend:
    return Trend(
        id=series.key.id,
        machine=series.key.machine,
        metric=series.key.metric,
        unit=series.key.unit,
        moments=series.moments.tolist(),
        values=series.values.tolist(),
        steps=step_positions,
    )


def _discontinued(all_series: list[_TimeSeries], entries: Sequence[IndexEntry]) -> dict[tuple[str, str], str]:
    """Return the last commit of each series that ends before its machine's latest commit, by machine and id."""
    latest_commits = {entry.side.machine: entry.side.commit for entry in entries}
    last_commits = {}
    for key, moments, _ in all_series:
        commit = entries[moments[-1]].side.commit
        if commit and commit != latest_commits[key.machine]:
            last_commits[key.machine, key.id] = commit
    return last_commits


def _change(series: _TimeSeries, step: ChangePoint, entries: Sequence[IndexEntry]) -> Change:
    key, moments, _ = series
    good = entries[moments[step.earliest - 1]].side
    likeliest = entries[moments[step.position]].side
    bad = entries[moments[step.latest]].side
    return Change(
        id=key.id,
        case=CaseId.parse(key.id).name,
        machine=key.machine,
        metric=key.metric,
        unit=key.unit,
        before=step.before,
        after=step.after,
        ratio=step.after / step.before,
        interval=step.interval,
        verdict="worse" if SIGNS[key.better] * (step.after - step.before) > 0 else "better",
        commit=likeliest.commit,
        started=likeliest.started,
        good=good.commit,
        bad=bad.commit,
        differences=[
            FactDifference(fact=name, base=version, head=bad.versions[name])
            for name, version in good.versions.items()
            if bad.versions.get(name, version) != version
        ],
    )
