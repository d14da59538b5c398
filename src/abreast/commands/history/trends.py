"""From an index to a history's rows, trends and changes."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from abreast.commands.history import steps
from abreast.commands.history.details import Change, Trend
from abreast.commands.history.figures import Key
from abreast.commands.history.index import Index, IndexEntry
from abreast.commands.history.steps import ChangePoint, Series
from abreast.common.digests import of_bytes
from abreast.common.errors import UsageError
from abreast.common.files import write_atomically
from abreast.results import statistics
from abreast.results.facts import FactDifference, short
from abreast.results.metrics import MEMORY_FLOOR, SIGNS
from abreast.results.row import Row, new_metric, new_row

_LEVEL_RUNS = 30


class Trends:
    def __init__(
        self, index: Index, entries: Sequence[IndexEntry], select: Sequence[str], threshold: float, memo: Path
    ) -> None:
        """`memo` keeps the steps of series that have not changed, since importing their library takes 0.7 s."""
        self._entries, self._threshold = entries, threshold
        self._latest = {entry.measured.machine: entry.measured.commit for entry in entries}
        every = list(_series(index, entries))
        # The same whatever is selected, so that a step does not come and go with -k.
        self._risk = statistics.FALSE_ALARM_RATE / 2 ** math.ceil(math.log2(len(every)))
        for text in select:
            if not any(text in key.id for key, *_ in every):
                raise UsageError(f"-k {text!r} selects no case.")
        self._rows: dict[tuple[str, str], Row] = {}
        self.trends: list[Trend] = []
        changes: list[tuple[int, Change]] = []
        known: dict[str, list[ChangePoint]] = {}
        with contextlib.suppress(OSError, ValueError):
            known = msgspec.json.decode(memo.read_bytes(), type=dict[str, list[ChangePoint]])
        used = dict(known) if select else {}
        for key, moments, values in every:
            if not select or any(text in key.id for text in select):
                question = f"{of_bytes(values.tobytes())} {key.metric} {threshold} {self._risk}"
                found = used[question] = known[question] if question in known else self._steps(key, values)
                self._add(key, moments, values, found)
                changes += [(int(moments[step.place]), self._change(key, moments, step)) for step in found]
        if used != known:
            with contextlib.suppress(OSError):
                write_atomically(memo, msgspec.json.encode(used))
        self.changes = [change for _, change in sorted(changes, key=lambda pair: -pair[0])]
        self.rows = list(self._rows.values())

    def _steps(self, key: Key, values: Series) -> list[ChangePoint]:
        floor = MEMORY_FLOOR if key.metric.endswith("_memory") else 0
        found = steps.find(np.maximum(values, floor), self._threshold, self._risk)
        return [step for step in found if abs(step.after - step.before) > floor]

    def _add(self, key: Key, moments: NDArray[np.int32], values: Series, found: list[ChangePoint]) -> None:
        places = [step.place for step in found]
        row = new_row(key.id, {}, case=_case(key), variant=key.machine, threshold=self._threshold)
        row = self._rows.setdefault((key.machine, key.id), row)
        count = min(_LEVEL_RUNS, max(1, math.isqrt(len(values))))
        first = float(np.median(values[: min([count, *places])]))
        last = float(np.median(values[max([len(values) - count, *places]) :]))
        metric = row["metrics"][key.metric] = new_metric(
            key.metric, unit=key.unit, better=key.better, value=last, runs=len(values)
        )
        metric["ratio"] = last / first if len(values) > 1 and min(first, last) > 0 else None
        if (commit := self._entries[moments[-1]].measured.commit) and commit != self._latest[key.machine]:
            row["notes"] = [f"It was last measured at {short(commit)}."]
        about = {"id": key.id, "machine": key.machine, "metric": key.metric, "unit": key.unit}
        self.trends.append(Trend(**about, moments=moments.tolist(), values=values.tolist(), steps=places))  # type: ignore[typeddict-item]

    def _change(self, key: Key, moments: NDArray[np.int32], step: ChangePoint) -> Change:
        good, first, bad = (self._entries[moments[n]].measured for n in (step.earliest - 1, step.place, step.latest))
        return Change(
            id=key.id,
            case=_case(key),
            machine=key.machine,
            metric=key.metric,
            unit=key.unit,
            before=step.before,
            after=step.after,
            ratio=step.after / step.before,
            interval=step.interval,
            verdict="worse" if SIGNS[key.better] * (step.after - step.before) > 0 else "better",
            commit=first.commit,
            started=first.started,
            good=good.commit,
            bad=bad.commit,
            differences=[
                FactDifference(fact=name, base=was, head=bad.versions[name])
                for name, was in good.versions.items()
                if bad.versions.get(name, was) != was
            ],
        )


def _case(key: Key) -> str:
    return key.id.partition("::")[2] or key.id


def _series(index: Index, entries: Sequence[IndexEntry]) -> Iterator[tuple[Key, NDArray[np.int32], Series]]:
    """Each with the places of its runs among the entries."""
    series = np.concatenate([index.series[entry.figures] for entry in entries])
    values = np.concatenate([index.values[entry.figures] for entry in entries])
    sizes = [entry.figures.stop - entry.figures.start for entry in entries]
    moments = np.repeat(np.arange(len(entries), dtype=np.int32), sizes)
    order = np.argsort(series.astype(np.min_scalar_type(len(index.keys))), kind="stable")  # narrow numbers sort faster
    for key, own in zip(index.keys, np.split(order, np.cumsum(np.bincount(series))), strict=False):
        if len(own):
            yield key, moments[own], values[own]
