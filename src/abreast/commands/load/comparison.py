"""Judges servers that took turns at the same load, as `ab` judges pairs of processes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from abreast.commands.load.client.statistics import Distribution, Sketch
from abreast.commands.load.points import LATENCIES, failed_share, length_ratio, sent_requests
from abreast.commands.load.tails import estimate_tail
from abreast.results import statistics
from abreast.results.metrics import judged_metrics, spec_of
from abreast.results.row import Row, add_note, metric_value, new_metric
from abreast.results.statistics import Estimate, Verdict, VerdictCriteria
from abreast.results.verdicts import row_verdict

STREAMED_METRICS = judged_metrics(("output_throughput", *LATENCIES))
"""The means that are judged when replies are streamed. Whole replies have fewer."""

_TAILS = {"ttft_p99": "ttft", "itl_p99": "itl", "e2e_p99": "e2e"}
_MIN_TAIL_THRESHOLD = 0.1  # A p99 rests on a hundredth of the requests, so it is known far less closely than a mean.
_LENGTH_INDEPENDENT_METRICS = ("ttft", "tpot", "ttft_p99", "itl_p99")
_MIN_REQUESTS = 100  # for each server, so that it has a p99
_MAX_ROUNDS_FACTOR = 3  # times --max-pairs, which is past any extension that the stopping rule allows
_MIN_PAIRS_FOR_INTERVAL = 3
_OPPOSITE: dict[Verdict, Verdict] = {"worse": "better", "better": "worse"}


class _Judgement(NamedTuple):
    server: int  # its index
    metric: str
    estimate: Estimate
    pairs: int
    criteria: VerdictCriteria


class ServerComparison:
    def __init__(self, servers: int, threshold: float, points: int, max_pairs: int, min_requests: int = 0) -> None:
        """The first server is the baseline. All `points` of the run share its rate of false alarms."""
        tests = points * len(judged_metrics({*STREAMED_METRICS, *_TAILS})) * (servers - 1)
        risk = statistics.FALSE_ALARM_RATE / tests
        self._criteria = VerdictCriteria.for_ratios(threshold, risk)
        self._tail_criteria = VerdictCriteria.for_ratios(max(threshold, _MIN_TAIL_THRESHOLD), risk)
        self._threshold = threshold
        self._max_pairs = max_pairs
        self._min_requests = max(min_requests, _MIN_REQUESTS)
        # Both are by the server's index and the metric.
        self._pairs: dict[tuple[int, str], list[tuple[Row, Row]]] = {}
        self._tail_pairs: dict[tuple[int, str], list[tuple[Sketch, Sketch]]] = {}
        self._baseline_requests = 0.0
        self.rounds = 0

    def add(self, rows: Sequence[Row], times: Sequence[Mapping[str, Distribution]] = ()) -> None:
        """Add one round, as a row for each server's window, and that window's latencies."""
        baseline, *others = rows
        self.rounds += 1
        self._baseline_requests += sent_requests(baseline)
        for index, row in enumerate(others, 1):
            for name in judged_metrics(baseline["metrics"].keys() & row["metrics"].keys()):
                if metric_value(baseline, name) and metric_value(row, name):
                    self._pairs.setdefault((index, name), []).append((baseline, row))
        sketches = [
            {tail: window[name].sketch() for tail, name in _TAILS.items() if window.get(name)} for window in times
        ]
        for index, tails in enumerate(sketches[1:], 1):
            for name in judged_metrics(sketches[0].keys() & tails.keys()):
                self._tail_pairs.setdefault((index, name), []).append((sketches[0][name], tails[name]))

    def _judgements(self) -> Iterator[_Judgement]:
        for (index, name), pairs in self._pairs.items():
            yield _Judgement(index, name, _estimate_mean(pairs, name, self._criteria), len(pairs), self._criteria)
        for (index, name), sketches in self._tail_pairs.items():
            baseline, other = zip(*sketches, strict=True)
            estimate = estimate_tail(baseline, other, self._tail_criteria, spec_of(name).floor)
            if estimate.verdict == "same" and sum(window.total for window in baseline) < _MIN_REQUESTS:
                estimate = estimate._replace(verdict="inconclusive")
            yield _Judgement(index, name, estimate, len(sketches), self._tail_criteria)

    @property
    def needs_more(self) -> bool:
        if not self._pairs or self.rounds >= _MAX_ROUNDS_FACTOR * self._max_pairs:
            return False
        return self._baseline_requests < self._min_requests or any(
            statistics.needs_more_pairs(each.estimate, each.pairs, each.criteria, self._max_pairs)
            for each in self._judgements()
        )

    def judge(self, rows: Sequence[Row]) -> None:
        """Put the ratios and the verdicts into the rows that pool each server's windows."""
        baseline, *others = rows
        for index, name in self._tail_pairs:
            for metrics in (baseline["metrics"], rows[index]["metrics"]):
                metrics[name] = new_metric(name, value=metrics[_TAILS[name]]["p99"])
        for index, name, estimate, pairs, _ in self._judgements():
            metric = rows[index]["metrics"][name]
            metric["ratio"] = math.exp(estimate.center)
            if pairs >= _MIN_PAIRS_FOR_INTERVAL:
                metric["interval"] = [math.exp(estimate.low), math.exp(estimate.high)]
            metric["verdict"] = estimate.verdict
            if metric["better"] == "higher":  # An estimate calls every rise worse.
                metric["verdict"] = _OPPOSITE.get(estimate.verdict, estimate.verdict)
        for row in others:
            self._discount_failures(baseline, row)
            self._discount_unequal_lengths(baseline, row)
            row["baseline"] = False
            row["verdict"] = row_verdict(row["metrics"])

    def _discount_failures(self, baseline: Row, row: Row) -> None:
        """Withdraw the verdicts that favour the server with more failures, since a refused request takes no time."""
        extra_failures = failed_share(row) - failed_share(baseline)
        is_doubtful: dict[Verdict | None, bool] = {
            "better": extra_failures > 0,
            "worse": extra_failures < 0,
            "same": abs(extra_failures) > self._threshold,
        }
        for metric in row["metrics"].values():
            if is_doubtful.get(metric["verdict"]):
                metric["verdict"] = "inconclusive"

    def _discount_unequal_lengths(self, baseline: Row, row: Row) -> None:
        """Withdraw the verdicts that replies of different lengths could explain."""
        ratio = length_ratio(baseline, row, "output_tokens")
        if abs(math.log(ratio)) <= self._threshold / 2:
            return
        text = f"The replies were {ratio:.2f} times as long as the baseline's, so only TTFT and TPOT are judged."
        add_note(row, "unequal-lengths", text)
        for name, metric in row["metrics"].items():
            if metric["verdict"] and name not in _LENGTH_INDEPENDENT_METRICS:
                metric["verdict"] = "inconclusive"


def _estimate_mean(pairs: Sequence[tuple[Row, Row]], name: str, criteria: VerdictCriteria) -> Estimate:
    """Estimate the logarithm of the ratio of the pooled figures, in which stalls count in full.

    Rare stalls make the test of the pooled figures weak. So a change is also accepted if the typical window has surely
    changed, provided that the pooled change is as large as the threshold and its interval excludes zero.
    """
    criteria = criteria._replace(risk=criteria.risk / 2)  # There are two tests.
    baseline_values = _pseudo_values([baseline for baseline, _ in pairs], name)
    other_values = _pseudo_values([other for _, other in pairs], name)
    differences = [new - old for old, new in zip(baseline_values, other_values, strict=True)]
    pooled = statistics.judge(differences, criteria._replace(trim_outliers=False))
    log_ratios = [math.log(metric_value(other, name) / metric_value(baseline, name)) for baseline, other in pairs]
    typical = statistics.judge(log_ratios, criteria).verdict
    both_rose = typical == "worse" and pooled.low > 0 and pooled.center > criteria.high
    both_fell = typical == "better" and pooled.high < 0 and pooled.center < criteria.low
    return pooled._replace(verdict=typical) if both_rose or both_fell else pooled


def _pseudo_values(windows: Sequence[Row], name: str) -> list[float]:
    """Return for each window the logarithm of the pooled figure plus that window's effect on it (the delta method).

    A mean of the windows' own logarithms would almost ignore a window with a long stall.
    """
    weights = [row["metrics"][name].get("calls") or metric_value(row, "duration") or 1 for row in windows]
    figures = [metric_value(row, name) for row in windows]
    pooled = fmean(figures, weights)
    mean_weight = fmean(weights)
    return [
        math.log(pooled) + weight / mean_weight * (figure / pooled - 1)
        for figure, weight in zip(figures, weights, strict=True)
    ]
