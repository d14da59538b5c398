"""The ways of loading that go on until they know: stable figures, a capacity, and which of two servers is faster."""

import itertools
import math
from collections.abc import Callable, Sequence
from statistics import fmean

from abreast.commands.load.client.driver import Tick
from abreast.commands.load.plan import LoadLevel
from abreast.commands.load.points import length_ratio, lost_share, sent_requests
from abreast.engine.schedule import LOOK_CALLS
from abreast.results import statistics
from abreast.results.row import Row, amount
from abreast.results.statistics import Estimate, Question, Verdict

JUDGED = ("output_throughput", "ttft", "tpot")
_PRECEDENCE: tuple[Verdict, ...] = ("worse", "better", "inconclusive", "same")
_PARTS = 6
_RESOLUTION = 1.05
_MOST_CONCURRENCY, _RATES = 16_384, (0.01, 100_000)


def is_stable(ticks: Sequence[Tick], least: int, threshold: float) -> bool:
    """Whether the mean latency is known within the threshold, and the mean TTFT within five times that.

    The time so far is cut into parts of at least `least` requests, of which the first is left out as the ramp.
    """
    marks = (
        [ticks[len(ticks) * part // _PARTS - 1] for part in range(1, _PARTS + 1)] if len(ticks) >= 2 * _PARTS else []
    )
    parts = list(itertools.pairwise(marks))
    if not parts or any(end.completed - start.completed < least for start, end in parts):
        return False
    for name, allowed in (("e2e", threshold), ("ttft", 5 * threshold)):
        means = [
            (getattr(end, name) - getattr(start, name)) / (end.completed - start.completed) for start, end in parts
        ]
        middle, _, high = statistics.interval(means)
        if high - middle > allowed * middle:
            return False
    return True


def capacity(
    start: LoadLevel, holds: Callable[[LoadLevel, bool], bool | None], most_streams: int
) -> tuple[LoadLevel | None, bool]:
    """The highest load that holds twice, and whether it is the server's limit rather than the search's or the client's.

    `holds` measures a load, at greater length if it is to confirm it, and gives None if the client was the limit.
    """
    least, most = _RATES if start.rate else (1, min(_MOST_CONCURRENCY, most_streams))

    def load(level: float) -> LoadLevel:
        return start._replace(rate=level) if start.rate else LoadLevel(int(level))

    def rounded(level: float) -> float:
        return float(f"{level:.3g}") if start.rate else round(level)

    good: list[float] = []
    bad, is_limit, level = math.inf, False, start.rate or start.concurrency or 1
    while True:
        is_confirming = level in good
        if outcome := holds(load(level), is_confirming):
            if is_confirming:
                return load(level), is_limit
            good.append(level)
        else:
            bad, is_limit, good = level, outcome is False, [one for one in good if one < level]
        if not good:
            if level <= least:
                return None, is_limit
            level = max(least, rounded(level / 2))
        else:
            level = min(2 * good[-1], most) if bad == math.inf else rounded(math.sqrt(good[-1] * bad))
            level = good[-1] if bad <= _RESOLUTION * good[-1] or level >= bad else level


class ServerComparison:
    """Windows of the same load on each server, judged as `ab` judges pairs of processes."""

    def __init__(self, servers: int, threshold: float, comparisons: int, max_pairs: int) -> None:
        risk = statistics.FALSE_ALARM_RATE / (2 * comparisons * len(JUDGED) * (servers - 1))  # for two tests each
        self._question, self._max_pairs = Question.about_ratios(threshold, risk), max_pairs
        self._windows: dict[tuple[int, str], list[tuple[Row, Row]]] = {}
        self._threshold, self.rounds, self._requests = threshold, 0, 0.0

    def add(self, rows: Sequence[Row]) -> None:
        self.rounds += 1
        self._requests += sent_requests(rows[0])
        for place, row in enumerate(rows[1:], 1):
            is_streamed = "ttft" in row["metrics"] and "ttft" in rows[0]["metrics"]
            for name in JUDGED if is_streamed else (JUDGED[0], "e2e"):
                if amount(rows[0], name) and amount(row, name):
                    self._windows.setdefault((place, name), []).append((rows[0], row))

    def _estimate(self, pairs: Sequence[tuple[Row, Row]], name: str) -> Estimate:
        """Of the pooled figures' ratio. Heavy tails leave it vague, so typical windows may vouch for its sign."""
        base, own = (_influences(side, name) for side in zip(*pairs, strict=True))
        differences = [new - old for old, new in zip(base, own, strict=True)]
        pooled = statistics.judge(differences, self._question._replace(trims=False))
        typical = statistics.judge([math.log(amount(b, name) / amount(a, name)) for a, b in pairs], self._question)
        agrees = {"worse": pooled.center > self._question.high, "better": pooled.center < self._question.low}
        return pooled._replace(verdict=typical.verdict) if agrees.get(typical.verdict) else pooled

    @property
    def needs_more(self) -> bool:
        judged = [(self._estimate(pairs, name), len(pairs)) for (_, name), pairs in self._windows.items()]
        if self.rounds >= 3 * self._max_pairs:
            return False
        return (bool(judged) and self._requests < LOOK_CALLS) or any(
            statistics.needs_more(estimate, pairs, self._question, self._max_pairs) for estimate, pairs in judged
        )

    def judge(self, rows: Sequence[Row]) -> None:
        """Put the ratios and verdicts into the rows of the pooled windows."""
        for (place, name), pairs in self._windows.items():
            metric, estimate = rows[place]["metrics"][name], self._estimate(pairs, name)
            metric["ratio"] = math.exp(estimate.center)
            metric["interval"] = [math.exp(estimate.low), math.exp(estimate.high)] if len(pairs) > 2 else None
            turned = {"worse": "better", "better": "worse"} if metric["better"] == "higher" else {}
            metric["verdict"] = turned.get(estimate.verdict, estimate.verdict)  # type: ignore[typeddict-item]
        for row in rows[1:]:
            self._withhold(rows[0], row)
            verdicts = {metric["verdict"] for metric in row["metrics"].values()}
            row["baseline"], row["verdict"] = False, next((one for one in _PRECEDENCE if one in verdicts), None)

    def _withhold(self, base: Row, row: Row) -> None:
        """The verdicts that unequal work could explain: what is refused or left unsaid takes no time."""
        lost, longer = lost_share(row) - lost_share(base), length_ratio(base, row, "output_tokens")
        doubtful = {"better": lost > 0, "worse": lost < 0, "same": abs(lost) > self._threshold}
        if is_unequal := abs(math.log(longer)) > self._threshold / 2:
            row["notes"].append(
                f"Its replies were {longer:.2f} times the baseline's length: only TTFT and TPOT are judged."
            )
        for name, metric in row["metrics"].items():
            if metric["verdict"] and (doubtful.get(metric["verdict"]) or (is_unequal and name not in ("ttft", "tpot"))):
                metric["verdict"] = "inconclusive"


def _influences(windows: Sequence[Row], name: str) -> list[float]:
    """The logarithm of the pooled figure, shifted by each window's pull on it: the delta method.

    A mean of the windows' own logarithms would all but ignore a window with a long stall.
    """
    weights = [row["metrics"][name].get("calls") or amount(row, "duration") or 1 for row in windows]
    figures = [amount(row, name) for row in windows]
    pooled, usual = fmean(figures, weights), fmean(weights)
    return [
        math.log(pooled) + weight / usual * (own / pooled - 1) for own, weight in zip(figures, weights, strict=True)
    ]
