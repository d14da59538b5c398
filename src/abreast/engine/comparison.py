"""A comparison is one problem with the ways of running it that are measured side by side, one in each variant."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from abreast.common.notes import Note
from abreast.engine.calibration import Calibration
from abreast.results import statistics, summaries
from abreast.results.metrics import MEMORY_METRICS, spec_of
from abreast.results.row import Agreement, Metric, Use
from abreast.results.sides import SideFacts
from abreast.results.statistics import Estimate, Question
from abreast.worker.protocol import Block, CaseInfo, Failure, GpuTiming, SharedInputs

_DOUBTING_PAIRS = 8
_MEMORY_SHARE = 0.1  # of the false alarm rate
_ALONE_PAIRS = range(3, 8)  # processes for a case with nothing to compare it with


class TimedBlock(NamedTuple):
    process: int
    round: int
    use: Use
    block: Block


@dataclass(eq=False)
class Variant:
    slot: int
    case: CaseInfo
    name: str
    label: str
    failure: Failure | None = None
    optional: bool = False  # a pull request's base: a case that fails here is new, not broken
    should_run: bool = False  # the base has this very benchmark, so a package that it lacks is a fault
    ran: bool = False
    completed: bool = False  # a whole visit
    blocks: list[TimedBlock] = field(default_factory=list)
    consecutive_calls: int = 0
    figures: dict[str, dict[int, float]] = field(default_factory=dict)  # by metric, then by process
    units: dict[str, str] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)
    dtype: str = "float32"
    overwritten: tuple[str, ...] = ()
    renewal_is_needless: bool = False
    outputs: Agreement = "unchecked"
    outputs_reason: str | None = None
    may_be_random: bool = False  # the baseline has given only one result so far
    notes: dict[Note, None] = field(default_factory=dict)
    facts: SideFacts = field(default_factory=SideFacts)  # of its side
    runtime: dict[str, Any] = field(default_factory=dict)  # what it ran on, as read back
    known: dict[str, Metric] = field(default_factory=dict)  # measured before the engine took it up
    weight: int = 0  # bytes that it is known to need
    lossy: bool = False  # so that outputs that differ are a result, not a fault

    def times(self, uses: tuple[Use, ...]) -> dict[int, float]:
        """The mean time of a call in each process."""
        totals: defaultdict[int, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for process, _, use, block in self.blocks:
            if use in uses:
                totals[process][0] += sum(block.seconds) * block.batch
                totals[process][1] += len(block.seconds) * block.batch
        return {process: seconds / calls for process, (seconds, calls) in totals.items()}


class Judgement(NamedTuple):
    estimate: Estimate
    question: Question
    pairs: int


@dataclass(eq=False)
class Comparison:
    id: str
    variants: list[Variant]  # the first is the baseline
    threshold: float
    timeout: float
    revisions: bool = False  # the variants run one benchmark on different code, not different benchmark variants
    risk: float = statistics.FALSE_ALARM_RATE  # of a false alarm, in each variant
    meter: GpuTiming = field(default_factory=GpuTiming)
    is_checked: bool = False  # and weighed, by its workflow, so that only its timing is left
    one_at_a_time: bool = False
    settled: set[Variant] = field(default_factory=set)  # need no more visits, though other variants do
    is_weighed_apart: bool = False
    must_renew: bool = False
    sharing: SharedInputs | None = None
    may_share: bool = True
    pace: Calibration = field(default_factory=Calibration)
    pairs: int = 0
    seconds: float = 0.0
    open_seconds: float = math.inf  # the least that setting its variants up has taken

    @property
    def running(self) -> list[Variant]:
        return [variant for variant in self.variants if variant.failure is None]

    @property
    def visited(self) -> list[Variant]:
        return [variant for variant in self.running if variant is self.baseline or variant not in self.settled]

    def settle(self, max_pairs: int) -> None:
        """Among many variants, leave out of further pairs those that are decided."""
        if len(self.running) > 2 and self.has_looked:
            metrics = {self.metric, *MEMORY_METRICS}
            self.settled = {
                variant
                for variant in self.running
                if not any(self._variant_needs_more(variant, m, max_pairs) for m in metrics)
            }

    def weigh_apart_if_in_doubt(self, max_pairs: int) -> None:
        """Memory that cases share, such as a cache's, falls on whichever comes first in a process. So start over."""
        is_due = (
            not self.one_at_a_time and self.pairs >= _DOUBTING_PAIRS and not self.needs_more(self.metric, max_pairs)
        )
        if is_due and self.needs_more("peak_memory", max_pairs):
            self.one_at_a_time = self.is_weighed_apart = True
            for variant in self.variants:
                variant.figures.pop("peak_memory", None)

    @property
    def baseline(self) -> Variant | None:
        """The first variant or, if that has failed and others are left to compare, the next."""
        running = self.running
        return running[0] if running and (running[0] is self.variants[0] or len(running) > 1) else None

    @property
    def has_looked(self) -> bool:
        return self.pace.looked.issuperset(variant.slot for variant in self.running)

    @property
    def renews(self) -> bool:
        return self.must_renew or not all(variant.renewal_is_needless for variant in self.running)

    def retreat(self) -> bool:
        """After a failure, start over without a liberty that abreast took and that may have caused it."""
        if not self.renews:
            self.must_renew = True
        elif self.sharing:
            self.sharing, self.may_share = None, False
        else:
            return False
        self.pace, self.pairs, self.settled = Calibration(), 0, set()
        for variant in self.variants:
            variant.blocks, variant.consecutive_calls = [], 0
        return True

    @property
    def metric(self) -> str:
        return self.variants[-1].case.metric

    @property
    def uses(self) -> tuple[Use, ...]:
        """The samples that count. On a machine that is never quiet, disturbed ones are all there is."""
        return ("kept", "disturbed") if self.pace.never_quiet else ("kept",)

    def observations(self, variant: Variant, metric: str) -> dict[int, float]:
        return variant.times(self.uses) if metric == "time" else variant.figures.get(metric, {})

    def judge(self, variant: Variant, metric: str) -> Judgement | None:
        if (first := self.baseline) is None or first is variant:
            return None
        baseline, own = self.observations(first, metric), self.observations(variant, metric)
        if not baseline.keys() & own.keys():
            return None
        risk = self.risk * (1 - _MEMORY_SHARE if metric == self.metric else _MEMORY_SHARE)
        if metric == "time":
            baseline, own = summaries.logarithms(baseline), summaries.logarithms(own)
            question = Question.about_ratios(self.threshold, risk)
        else:
            floor = spec_of(metric).floor
            question = summaries.value_question(baseline, self.threshold, floor, risk)
        differences = summaries.paired(baseline, own)
        estimate = statistics.judge(differences, question)
        if metric == "time" and not self.has_looked:
            estimate = estimate._replace(verdict="inconclusive")
        return Judgement(estimate, question, len(differences))

    def needs_more(self, metric: str, max_pairs: int) -> bool:
        """Whether the metric should be observed in another pair of processes."""
        if self.pairs > statistics.fewest_pairs(self.risk) and self.seconds > self.timeout * len(self.running):
            return False
        # A model's pairs are too dear for overtime.
        if self.pairs >= (max(max_pairs, statistics.fewest_pairs(self.risk) + 1) if self.is_checked else 4 * max_pairs):
            return False
        return any(self._variant_needs_more(variant, metric, max_pairs) for variant in self.running)

    def _variant_needs_more(self, variant: Variant, metric: str, max_pairs: int) -> bool:
        if self.baseline is None or len(self.running) == 1:
            return metric == self.metric and self._is_vague(self.observations(variant, metric), metric)
        if variant is self.baseline:
            return False
        if (judged := self.judge(variant, metric)) is None:
            is_wanted = self.is_weighed_apart and metric == "peak_memory"
            return metric == "time" or is_wanted or (metric == self.metric and not self.pairs)
        estimate, question, pairs = judged
        if metric != self.metric and question.low <= estimate.center <= question.high:
            return False  # memory holds a case up only where it seems to have changed
        return statistics.needs_more(estimate, pairs, question, max_pairs)

    def _is_vague(self, seen: dict[int, float], metric: str) -> bool:
        if metric != "time":
            return self.pairs < _ALONE_PAIRS.start
        if len(seen) not in _ALONE_PAIRS:
            return len(seen) < _ALONE_PAIRS.start
        middle, _, high = statistics.interval(list(summaries.logarithms(seen).values()))
        return high - middle > self.threshold or not self.has_looked
