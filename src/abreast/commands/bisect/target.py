"""One change in one case: how its rows are read, and its search through reverts and merges."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from abreast.commands.bisect.probes import Care, Probes
from abreast.commands.bisect.ranges import RevisionRange
from abreast.commands.bisect.search import Reading, Step, explains, hunt
from abreast.results import statistics
from abreast.results.metrics import MEMORY_FLOOR, MEMORY_METRICS
from abreast.results.row import Row, figure

_APART, _MOST_PAIRS = 4, 6  # standard errors, and for a glance


class BisectTarget(NamedTuple):
    id: str
    case: str
    metric: str  # or `outputs`, or `timeout`
    verdict: str
    sign: int  # of the change in its figure
    threshold: float

    def least(self, whole: Reading) -> float:
        """That matters. Outputs may change again after their first change, so the rest is always looked at."""
        least = whole.size / 10
        if self.metric in MEMORY_METRICS and whole.ratio and whole.ratio != 1:
            least = min(least, max(MEMORY_FLOOR, self.threshold * whole.size / abs(whole.ratio - 1)))
        return {"time": math.log1p(self.threshold), "outputs": -1}.get(self.metric, least)

    def is_all(self, part: Reading, whole: Reading) -> bool:
        """Of the whole change, as far as two readings can tell."""
        return part.is_confirmed and explains(
            part, whole, max(self.least(whole), 2 * math.hypot(part.error, whole.error))
        )

    def read(self, rows: Sequence[Row]) -> Reading | None:
        """A time-out counts as slow."""
        if not rows or not {row["status"] for row in rows} <= {"ok", "timeout"}:
            return None
        base, head = rows
        if "timeout" in (base["status"], head["status"]):
            if self.metric not in ("time", "timeout"):
                return None
            is_new = base["status"] == "ok"
            return Reading(is_new, 0.0 if not is_new else 1.0 if self.metric == "timeout" else math.inf)
        if self.metric in ("outputs", "timeout"):
            differs = self.metric == "outputs" and head["outputs"] == "differ"
            return Reading(differs, float(differs))
        if not all(self.metric in row["metrics"] for row in rows):
            return None
        metric = head["metrics"][self.metric]
        size, error, scatter = (figure(metric) or 0) - (figure(base["metrics"][self.metric]) or 0), 0.0, 0.0
        if self.metric == "time":
            (low, high), pairs = metric["interval"] or (1e-9, 1e9), metric["processes"]
            size, error = math.log(metric["ratio"] or 1), math.log(high / low) / 2
            scatter = error * math.sqrt(pairs) / statistics.student(max(1, pairs - 1), statistics.INTERVAL_TAIL)
        is_confirmed = metric["verdict"] == self.verdict and self.sign * size > 0
        return Reading(is_confirmed, self.sign * size, error, metric["ratio"], metric["interval"], scatter)


class TargetSearch:
    def __init__(self, line: RevisionRange, probes: Probes, sought: BisectTarget) -> None:
        self._line, self._probes, self._sought = line, probes, sought

    def _compare(self, old: str, new: str, whole: Reading | None) -> Reading | None:
        """A glance takes as many pairs as tell none of the whole change from all of it."""
        metric, pairs = self._sought.metric, 0
        if whole and metric in ("time", "timeout"):
            pairs = min(max(1, math.ceil((_APART * whole.scatter / whole.size) ** 2)), _MOST_PAIRS)
        reading = self._sought.read(self._probes.compare(old, new, [self._sought.id], Care(metric == "outputs", pairs)))
        if reading and whole and pairs:  # so few cannot show their own scatter
            return reading._replace(error=2.5 * whole.scatter / math.sqrt(pairs))
        return reading

    def steps(self, whole: Reading) -> list[Step]:
        least = self._sought.least(whole)
        return [inner for step in self._hunt(self._line.points, least, whole) for inner in self._within(step, least)]

    def _hunt(self, line: Sequence[str], least: float, whole: Reading | None = None) -> list[Step]:
        """A step that was reverted gives way to whatever it hid."""
        found: dict[int, Step] = {}
        for step in hunt(line, self._compare, least, whole):
            end = line.index(step.commits[-1])
            revert = self._line.undoing(step.commits, line[end + 1 :]) if step.is_located else None
            if revert and self._is_undone(step, line[(place := line.index(revert)) - 1], revert, least):
                hidden = [*self._hunt(line[end:place], least), *self._hunt(line[place:], least)]
                found |= {line.index(own.commits[-1]): own for own in hidden}
            else:
                found[end] = step
        return [found[end] for end in sorted(found)]

    def _is_undone(self, step: Step, before: str, revert: str, least: float) -> bool:
        if self._sought.metric == "outputs":
            return (rest := self._compare(step.commits[0], revert, None)) is not None and not rest.is_confirmed
        back = self._compare(revert, before, None)
        return back is not None and back.is_confirmed and step.reading.size - back.size <= least + back.error

    def _within(self, step: Step, least: float) -> list[Step]:
        """A merge is to blame only for what the branches that it brings in do not have by themselves."""
        if len(step.commits) > 2:
            return [step]
        inner: list[Step] = []
        unseen: list[str] = []
        for branch in self._line.branches(*step.commits):
            runs, whole = self._running_part(branch)
            inner += self._hunt(runs, least, whole)
            unseen += branch[len(runs) :]
        step = step._replace(commits=[step.commits[0], *unseen, step.commits[1]])
        remains = not inner or step.reading.size - sum(found.reading.size for found in inner) > max(
            least, step.reading.error
        )
        return [*(own for found in inner for own in self._within(found, least)), *[step] * remains]

    def _running_part(self, branch: list[str]) -> tuple[list[str], Reading | None]:
        """Its last commits may need what it was merged into."""
        dropped = 0
        while len(part := branch[: max(1, len(branch) - dropped)]) > 1:
            if whole := self._compare(part[0], part[-1], None):
                return part, whole
            dropped = 2 * dropped or 1
        return part, None
