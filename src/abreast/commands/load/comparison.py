"""Judges servers that took turns at the same load, as `ab` judges pairs of processes."""

import math
from collections.abc import Sequence
from statistics import fmean

from abreast.commands.load.points import LATENCIES, failed_share, length_ratio, sent_requests
from abreast.results import statistics
from abreast.results.metrics import judged_metrics
from abreast.results.row import Row, add_note, metric_value
from abreast.results.statistics import Estimate, Verdict, VerdictCriteria
from abreast.results.verdicts import row_verdict

STREAMED_METRICS = judged_metrics(("output_throughput", *LATENCIES))
"""The metrics that are judged when replies are streamed. Whole replies have fewer."""

_LENGTH_INDEPENDENT_METRICS = ("ttft", "tpot")
_MIN_REQUESTS = 32  # for each server; fewer would seldom include a rare stall
_MAX_ROUNDS_FACTOR = 3  # times --max-pairs, which is past any extension that the stopping rule allows
_MIN_PAIRS_FOR_INTERVAL = 3
_OPPOSITE: dict[Verdict, Verdict] = {"worse": "better", "better": "worse"}

_WindowPairs = Sequence[tuple[Row, Row]]


class ServerComparison:
    def __init__(self, servers: int, threshold: float, points: int, max_pairs: int) -> None:
        """The first server is the baseline. All `points` of the run share its rate of false alarms."""
        tests = 2 * points * len(STREAMED_METRICS) * (servers - 1)  # `_estimate` makes two tests of each metric.
        self._question = VerdictCriteria.for_ratios(threshold, statistics.FALSE_ALARM_RATE / tests)
        self._threshold = threshold
        self._max_pairs = max_pairs
        self._pairs: dict[tuple[int, str], list[tuple[Row, Row]]] = {}  # by the server's index and the metric
        self._baseline_requests = 0.0
        self.rounds = 0

    def add(self, rows: Sequence[Row]) -> None:
        """Add one round, as a row for each server's window."""
        baseline, *others = rows
        self.rounds += 1
        self._baseline_requests += sent_requests(baseline)
        for index, row in enumerate(others, 1):
            for name in judged_metrics(baseline["metrics"].keys() & row["metrics"].keys()):
                if metric_value(baseline, name) and metric_value(row, name):
                    self._pairs.setdefault((index, name), []).append((baseline, row))

    def _estimate(self, pairs: _WindowPairs, name: str) -> Estimate:
        """Estimate the logarithm of the ratio of the pooled figures.

        Rare stalls make its interval wide. If the typical window has surely changed in the same direction, that gives
        the verdict, unless one more stall would undo the pooled change.
        """
        baseline_values = _pseudo_values([baseline for baseline, _ in pairs], name)
        other_values = _pseudo_values([other for _, other in pairs], name)
        differences = [new - old for old, new in zip(baseline_values, other_values, strict=True)]
        pooled = statistics.judge(differences, self._question._replace(trim_outliers=False))
        log_ratios = [math.log(metric_value(other, name) / metric_value(baseline, name)) for baseline, other in pairs]
        typical = statistics.judge(log_ratios, self._question)
        # These means repeat the window that speaks most against the change.
        both_rose = typical.verdict == "worse" and fmean([*differences, min(differences)]) > self._question.high
        both_fell = typical.verdict == "better" and fmean([*differences, max(differences)]) < self._question.low
        return pooled._replace(verdict=typical.verdict) if both_rose or both_fell else pooled

    @property
    def needs_more(self) -> bool:
        if not self._pairs or self.rounds >= _MAX_ROUNDS_FACTOR * self._max_pairs:
            return False
        return self._baseline_requests < _MIN_REQUESTS or any(
            statistics.needs_more_pairs(self._estimate(pairs, name), len(pairs), self._question, self._max_pairs)
            for (_, name), pairs in self._pairs.items()
        )

    def judge(self, rows: Sequence[Row]) -> None:
        """Put the ratios and the verdicts into the rows that pool each server's windows."""
        for (index, name), pairs in self._pairs.items():
            estimate = self._estimate(pairs, name)
            metric = rows[index]["metrics"][name]
            metric["ratio"] = math.exp(estimate.center)
            if len(pairs) >= _MIN_PAIRS_FOR_INTERVAL:
                metric["interval"] = [math.exp(estimate.low), math.exp(estimate.high)]
            metric["verdict"] = estimate.verdict
            if metric["better"] == "higher":  # An estimate calls every rise worse.
                metric["verdict"] = _OPPOSITE.get(estimate.verdict, estimate.verdict)
        baseline, *others = rows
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
