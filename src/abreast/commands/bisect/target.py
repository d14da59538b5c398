"""One change in one case: how its rows are read, and how its search follows reverts and merges."""

import logging
import math
from collections.abc import Sequence
from typing import NamedTuple

from abreast.commands.bisect.probes import ProbeRunner, RowPair
from abreast.commands.bisect.ranges import RevisionRange
from abreast.commands.bisect.search import Reading, Step, explains, find_steps
from abreast.results import statistics
from abreast.results.facts import short_revision
from abreast.results.metrics import spec_of
from abreast.results.row import main_value

logger = logging.getLogger(__name__)

_QUICK_SEPARATION = (
    4  # A quick reading aims to put "no change" and "all of the change" this many standard errors apart.
)
_MAX_QUICK_PAIRS = 6  # More would cost about as much as a full comparison.
_QUICK_ERROR = 2.5  # standard errors in half the interval of a quick reading
_MIN_SHARE = 0.1  # Where no threshold applies, a smaller share of the total change is not searched for.
_UNKNOWN_INTERVAL = (1e-9, 1e9)  # stands in for the interval of a ratio that too few pairs are behind


class BisectTarget(NamedTuple):
    """The change in one metric of one case, whose cause is to be found."""

    id: str
    case: str
    metric: str  # or `outputs`, or `timeout`
    verdict: statistics.Verdict
    sign: int  # of the change in its figure
    threshold: float

    def min_size(self, total: Reading) -> float:
        """Return the size of the smallest change that is worth a search."""
        if self.metric == "time":
            return math.log1p(self.threshold)
        if self.metric == "outputs":
            return -1  # Outputs may change again after their first change, so no step ever explains the total.
        size = _MIN_SHARE * total.size
        if (floor := spec_of(self.metric).floor) and total.ratio and total.ratio != 1:
            base_value = total.size / abs(total.ratio - 1)
            return min(size, max(floor, self.threshold * base_value))
        return size

    def explains(self, part: Reading, total: Reading) -> bool:
        """Return whether `part` is all of the total change, as far as two noisy readings can tell."""
        noise = 2 * math.hypot(part.error, total.error)
        return part.is_confirmed and explains(part, total, max(self.min_size(total), noise))

    def read(self, pair: RowPair | None) -> Reading | None:
        """Return the change that the rows show, or None if the case did not run on both sides."""
        if pair is None:
            return None
        statuses = {row["status"] for row in pair}
        if not statuses <= {"ok", "timeout"}:
            return None
        if "timeout" in statuses:
            return self._read_timeout(pair)
        if self.metric in ("outputs", "timeout"):
            differs = self.metric == "outputs" and pair.head["outputs"] == "differ"
            return Reading(differs, float(differs))
        if not all(self.metric in row["metrics"] for row in pair):
            return None
        return self._read_metric(pair)

    def _read_timeout(self, pair: RowPair) -> Reading | None:
        """Read rows of which at least one timed out. A new timeout counts as infinitely slow."""
        if self.metric not in ("time", "timeout"):
            return None
        if pair.base["status"] == "timeout":
            return Reading(False, 0.0)
        return Reading(True, 1.0 if self.metric == "timeout" else math.inf)

    def _read_metric(self, pair: RowPair) -> Reading:
        metric = pair.head["metrics"][self.metric]
        if self.metric == "time":  # The logarithms of ratios add up along the commits.
            size = math.log(metric["ratio"] or 1)
            low, high = metric["interval"] or _UNKNOWN_INTERVAL
            error = math.log(high / low) / 2
            pairs = metric["processes"]
            pair_stdev = (
                error * math.sqrt(pairs) / statistics.t_critical_value(max(1, pairs - 1), statistics.INTERVAL_TAIL)
            )
        else:
            size = (main_value(metric) or 0) - (main_value(pair.base["metrics"][self.metric]) or 0)
            error = pair_stdev = 0.0
        is_confirmed = metric["verdict"] == self.verdict and self.sign * size > 0
        return Reading(is_confirmed, self.sign * size, error, metric["ratio"], metric["interval"], pair_stdev)


class TargetSearch:
    def __init__(self, revision_range: RevisionRange, probes: ProbeRunner, target: BisectTarget) -> None:
        self._range = revision_range
        self._probes = probes
        self._target = target

    def steps(self, total: Reading) -> list[Step]:
        """Return the steps that cause the target's total change."""
        min_size = self._target.min_size(total)
        steps = self._find_lasting_steps(self._range.revisions, min_size, total)
        return [inner for step in steps for inner in self._follow_merge(step, min_size)]

    def _compare(self, old: str, new: str, total: Reading | None = None) -> Reading | None:
        """Make a full comparison or, given the total change, take a quick reading."""
        target = self._target
        fixed_pairs = 0
        if total and target.metric in ("time", "timeout"):
            needed = math.ceil((_QUICK_SEPARATION * total.pair_stdev / total.size) ** 2)
            fixed_pairs = min(max(1, needed), _MAX_QUICK_PAIRS)
        pairs = self._probes.compare(old, new, [target.id], smoke=target.metric == "outputs", fixed_pairs=fixed_pairs)
        reading = target.read(pairs.get(target.id))
        if reading and total and fixed_pairs:  # So few pairs cannot show their own noise, so the ends' is used.
            return reading._replace(error=_QUICK_ERROR * total.pair_stdev / math.sqrt(fixed_pairs))
        return reading

    def _find_lasting_steps(self, commits: Sequence[str], min_size: float, total: Reading | None = None) -> list[Step]:
        """Return the steps in these commits. One that was reverted is replaced by the steps that it hid."""
        steps: list[Step] = []
        for step in find_steps(commits, self._compare, min_size, total):
            end = commits.index(step.commits[-1])
            revert = self._range.find_revert(step.commits, commits[end + 1 :]) if step.is_located else None
            if revert and self._is_undone(step, commits[commits.index(revert) - 1], revert, min_size):
                logger.info(
                    "%s is not reported, because %s reverts it.", short_revision(commits[end]), short_revision(revert)
                )
                steps += self._find_lasting_steps(commits[end : commits.index(revert)], min_size)
                steps += self._find_lasting_steps(commits[commits.index(revert) :], min_size)
            else:
                steps.append(step)
        steps_by_end = {commits.index(step.commits[-1]): step for step in steps}  # A step can be found twice.
        return [steps_by_end[end] for end in sorted(steps_by_end)]

    def _is_undone(self, step: Step, before_revert: str, revert: str, min_size: float) -> bool:
        if self._target.metric == "outputs":
            overall = self._compare(step.commits[0], revert)
            return overall is not None and not overall.is_confirmed
        undone = self._compare(revert, before_revert)  # In reverse, a revert changes the figure as the step did.
        return undone is not None and undone.is_confirmed and step.reading.size - undone.size <= min_size + undone.error

    def _follow_merge(self, step: Step, min_size: float) -> list[Step]:
        """Return the steps in the branches that a merge brings in, and the merge if they do not explain it all."""
        if len(step.commits) > 2:
            return [step]
        parent, merge = step.commits
        branch_steps: list[Step] = []
        broken_commits: list[str] = []
        for branch in self._range.merged_branches(parent, merge):
            logger.info(
                "%s is a merge, so the %d commits of its branch are searched.", short_revision(merge), len(branch) - 1
            )
            runnable, total = self._runnable_start(branch)
            branch_steps += self._find_lasting_steps(runnable, min_size, total)
            broken_commits += branch[len(runnable) :]

        steps = [inner for branch_step in branch_steps for inner in self._follow_merge(branch_step, min_size)]
        unexplained = step.reading.size - sum(branch_step.reading.size for branch_step in branch_steps)
        if not branch_steps or unexplained > max(min_size, step.reading.error):
            steps.append(step._replace(commits=[parent, *broken_commits, merge]))
        return steps

    def _runnable_start(self, branch: list[str]) -> tuple[list[str], Reading | None]:
        """Return the branch up to a commit that runs, and the change over that part.

        The last commits of a branch may need the code that it was merged into.
        """
        dropped = 0
        while len(branch) - dropped > 1:
            commits = branch[: len(branch) - dropped]
            if total := self._compare(commits[0], commits[-1]):
                return commits, total
            dropped = max(1, 2 * dropped)
        return branch[:1], None
