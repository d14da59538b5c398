"""A comparison holds one case's variants, what has been observed of them, and the rule for when that is enough."""

import logging
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from abreast.common.notes import Note
from abreast.engine import constants
from abreast.engine.calibration import Calibration
from abreast.results import statistics, summaries
from abreast.results.metrics import GUARD_METRICS, SIGNS, direction_of, spec_of
from abreast.results.row import Agreement, Metric, Use
from abreast.results.sides import SideFacts
from abreast.results.statistics import Estimate, VerdictCriteria
from abreast.worker.protocol import Block, CaseInfo, Failure, GpuTiming, Runtime, SharedInputs

logger = logging.getLogger(__name__)


class TimedBlock(NamedTuple):
    process: int  # the number of the pair whose worker timed it
    round: int
    use: Use
    block: Block


@dataclass(eq=False)
class Variant:
    """One way to run a case, such as a revision or a backend, with all that has been observed of it."""

    slot: int  # the worker that runs it
    case: CaseInfo
    name: str  # the case's name in a report
    label: str  # the variant's name in a report
    failure: Failure | None = None
    is_base: bool = False  # it is a pull request's base, so a case that fails here is new, not broken
    has_same_benchmark: bool = False  # the base has this very benchmark, so a package that it lacks is a fault
    has_run: bool = False
    has_completed_visit: bool = False
    blocks: list[TimedBlock] = field(default_factory=list)
    consecutive_calls: int = 0  # the most that were kept from one visit
    readings: dict[str, dict[int, float]] = field(default_factory=dict)  # metrics other than time, by process
    units: dict[str, str] = field(default_factory=dict)  # of those metrics
    counts: dict[str, float] = field(default_factory=dict)  # the flops, bytes and items of one call
    dtype: str = "float32"
    overwritten: tuple[str, ...] = ()  # the arguments that a call changes
    can_skip_setups: bool = False  # its suite repeats the set-up before each call, but calls take as long without
    outputs: Agreement = "unchecked"
    outputs_reason: str | None = None
    may_be_random: bool = False  # the baseline has given only one result so far
    notes: dict[Note, None] = field(default_factory=dict)  # an ordered set
    facts: SideFacts = field(default_factory=SideFacts)  # what its worker reported about its side
    runtime: Runtime = field(default_factory=Runtime)
    extra_metrics: dict[str, Metric] = field(default_factory=dict)  # metrics that the command measured itself
    memory_needed: int = 0  # the bytes of memory that it is known to need
    is_lossy: bool = False  # outputs that differ are a result, not a fault

    def add_note(self, code: str, text: str) -> None:
        self.notes[Note(code, text)] = None

    def add_reading(self, metric: str, process: int, value: float, unit: str | None = None) -> None:
        """Record one process's value of a metric other than time. The unit defaults to that in the table of metrics."""
        self.readings.setdefault(metric, {})[process] = value
        self.units[metric] = spec_of(metric).unit if unit is None else unit

    def mean_times(self, uses: tuple[Use, ...]) -> dict[int, float]:
        """Return the mean time of a call in each process, from the blocks that have one of these uses."""
        seconds: defaultdict[int, float] = defaultdict(float)
        calls: defaultdict[int, int] = defaultdict(int)
        for process, _, use, block in self.blocks:
            if use in uses:
                seconds[process] += sum(block.seconds) * block.batch
                calls[process] += len(block.seconds) * block.batch
        return {process: seconds[process] / calls[process] for process in seconds}


class Judgement(NamedTuple):
    """How one metric of a variant compares with the baseline's."""

    estimate: Estimate
    criteria: VerdictCriteria
    pairs: int  # those that observed the metric on both


@dataclass(eq=False)
class Comparison:
    """One case's variants, which are measured side by side against a baseline."""

    id: str
    variants: list[Variant]  # the first is the baseline
    threshold: float
    timeout: float
    runs_same_benchmark: bool = False  # the variants differ in their side, and not in their benchmark
    risk: float = statistics.FALSE_ALARM_RATE  # the chance of a false alarm that each variant is allowed
    gpu_timing: GpuTiming = field(default_factory=GpuTiming)
    only_needs_timing: bool = False  # the command has dealt with outputs and memory, so only the timing is left
    one_at_a_time: bool = False
    decided: set[Variant] = field(default_factory=set)  # these need no more visits, though other variants do
    measures_memory_alone: bool = False  # this is why it runs one at a time
    must_repeat_setups: bool = False
    shared_inputs: SharedInputs | None = None
    may_share_inputs: bool = True
    calibration: Calibration = field(default_factory=Calibration)
    pairs: int = 0
    seconds: float = 0.0  # spent on its visits
    setup_seconds: float = math.inf  # the least that setting its variants up has taken

    @property
    def metric(self) -> str:
        """The metric that the case is about, which is usually time."""
        return self.variants[-1].case.metric

    @property
    def metric_names(self) -> list[str]:
        """The metrics that the engine observes and judges: the case's own, and the guards."""
        return list(dict.fromkeys([self.metric, *GUARD_METRICS]))

    @property
    def running(self) -> list[Variant]:
        """The variants that have not failed."""
        return [variant for variant in self.variants if variant.failure is None]

    @property
    def to_visit(self) -> list[Variant]:
        """The baseline, and the running variants that are undecided."""
        return [variant for variant in self.running if variant is self.baseline or variant not in self.decided]

    @property
    def baseline(self) -> Variant | None:
        """The first variant or, if that has failed and two others are left to compare, the next."""
        running = self.running
        if running and (running[0] is self.variants[0] or len(running) > 1):
            return running[0]
        return None

    @property
    def has_had_long_visit(self) -> bool:
        """Whether every running variant has had its long visit."""
        return self.calibration.had_long_visit.issuperset(variant.slot for variant in self.running)

    @property
    def repeats_setups(self) -> bool:
        """Whether the set-up is repeated before each call, in suites that ask for that."""
        return self.must_repeat_setups or not all(variant.can_skip_setups for variant in self.running)

    @property
    def counted_uses(self) -> tuple[Use, ...]:
        """The kinds of sample that count. On a machine that is never quiet, disturbed ones are all there is."""
        return ("kept", "disturbed") if self.calibration.is_never_quiet else ("kept",)

    def observations(self, variant: Variant, metric: str) -> dict[int, float]:
        """Return the variant's value of a metric in each process."""
        if metric == "time":
            return variant.mean_times(self.counted_uses)
        return variant.readings.get(metric, {})

    def judge(self, variant: Variant, metric: str) -> Judgement | None:
        """Compare a variant with the baseline. Return None if no pair has observed the metric on both."""
        baseline = self.baseline
        if baseline is None or baseline is variant:
            return None
        baseline_values = self.observations(baseline, metric)
        variant_values = self.observations(variant, metric)
        if not baseline_values.keys() & variant_values.keys():
            return None
        guard_risk = self.risk * constants.GUARD_RISK_SHARE
        risk = self.risk - guard_risk if metric == self.metric else guard_risk / len(GUARD_METRICS)
        if metric == "time":
            baseline_values = summaries.logarithms(baseline_values)
            variant_values = summaries.logarithms(variant_values)
            criteria = VerdictCriteria.for_ratios(self.threshold, risk)
        else:
            criteria = summaries.value_criteria(baseline_values, self.threshold, spec_of(metric).floor, risk)
        sign = SIGNS[direction_of(metric, variant.units.get(metric, ""))]  # A positive difference is for the worse.
        differences = [sign * change for change in summaries.paired_differences(baseline_values, variant_values)]
        estimate = statistics.judge(differences, criteria)
        if metric == "time" and not self.has_had_long_visit:
            estimate = estimate._replace(verdict="inconclusive")
        return Judgement(estimate, criteria, len(differences))

    def needs_more(self, metric: str, max_pairs: int) -> bool:
        """Return whether the metric should be observed in another pair of processes."""
        if self.has_used_timeout or self.pairs >= self.pair_limit(max_pairs):
            return False
        return any(self._variant_needs_more(variant, metric, max_pairs) for variant in self.running)

    @property
    def has_used_timeout(self) -> bool:
        """Whether each variant has had `--timeout` in all, and enough pairs for a verdict."""
        return self.pairs > statistics.fewest_pairs(self.risk) and self.seconds > self.timeout * len(self.running)

    def pair_limit(self, max_pairs: int) -> int:
        """Return the number of pairs after which the comparison ends, however uncertain it is."""
        if self.only_needs_timing:  # These are models, whose pairs cost too much to go beyond `max_pairs`.
            return max(max_pairs, statistics.fewest_pairs(self.risk) + 1)
        return constants.HARD_PAIR_LIMIT_FACTOR * max_pairs

    def _variant_needs_more(self, variant: Variant, metric: str, max_pairs: int) -> bool:
        if self.baseline is None or len(self.running) == 1:
            return metric == self.metric and self._is_imprecise(variant, metric)
        if variant is self.baseline:
            return False
        judgement = self.judge(variant, metric)
        if judgement is None:
            return self._awaits_first_observation(metric)
        estimate, criteria, pairs = judgement
        if metric != self.metric and criteria.low <= estimate.center <= criteria.high:
            return False  # A guard holds a case up only where it seems to have changed.
        return statistics.needs_more_pairs(estimate, pairs, criteria, max_pairs)

    def _awaits_first_observation(self, metric: str) -> bool:
        """Return whether a metric that has not been observed yet is still expected. Some cannot be read at all."""
        if metric == "time" or (metric == "peak_memory" and self.measures_memory_alone):
            return True
        return metric == self.metric and self.pairs == 0

    def _is_imprecise(self, variant: Variant, metric: str) -> bool:
        """Return whether a variant with nothing to compare it with should be measured in another process."""
        if metric != "time":
            return self.pairs < constants.MIN_PROCESSES_ALONE
        times = self.observations(variant, metric)
        if len(times) < constants.MIN_PROCESSES_ALONE:
            return True
        if len(times) >= constants.MAX_PROCESSES_ALONE:
            return False
        center, _, high = statistics.interval(list(summaries.logarithms(times).values()))
        return high - center > self.threshold or not self.has_had_long_visit

    def set_aside_decided_variants(self, max_pairs: int) -> None:
        """Among three or more variants, leave those that are decided out of further pairs."""
        if len(self.running) > 2 and self.has_had_long_visit:
            self.decided = {
                variant
                for variant in self.running
                if not any(self._variant_needs_more(variant, metric, max_pairs) for metric in self.metric_names)
            }

    def isolate_if_memory_is_undecided(self, max_pairs: int) -> None:
        """If only peak memory is still undecided after many pairs, measure it afresh in processes of the case's own.

        Memory that cases share, such as a cache's, is counted for whichever case comes first in a process.
        """
        if self.one_at_a_time or self.pairs < constants.MEMORY_DOUBT_PAIRS:
            return
        if self.needs_more(self.metric, max_pairs) or not self.needs_more("peak_memory", max_pairs):
            return
        logger.info("%s runs one at a time from now on, because its peak memory is still undecided.", self.id)
        self.one_at_a_time = True
        self.measures_memory_alone = True
        for variant in self.variants:
            variant.readings.pop("peak_memory", None)

    def restart_without_shortcut(self) -> bool:
        """After a failure, start over without skipping set-ups or sharing inputs, either of which may have caused it.

        Return False if neither was in use, so that the failure is the case's own.
        """
        if not self.repeats_setups:
            logger.info("%s failed, and starts over with its set-up repeated before each call.", self.id)
            self.must_repeat_setups = True
        elif self.shared_inputs:
            logger.info("%s failed, and starts over with each variant on its own inputs.", self.id)
            self.shared_inputs = None
            self.may_share_inputs = False
        else:
            return False
        self.calibration = Calibration()
        self.pairs = 0
        self.decided = set()
        for variant in self.variants:
            variant.blocks = []
            variant.consecutive_calls = 0
        return True
