"""Service-level objectives, such as `ttft.p99<500ms`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from abreast.commands.load.client.statistics import RequestStatistics
from abreast.common import units
from abreast.common.errors import UsageError

_TAILS = {"mean": 0.0, "max": 0.0, "median": 0.5, "p90": 0.1, "p95": 0.05, "p99": 0.01, "p999": 0.001}
"""For each statistic, the share of the requests that may be slower than the limit by any amount."""
_ALIASES = {"p50": "median", "p99.9": "p999"}
_DEFAULT_STATISTIC = "p99"
_MAX_UNSERVED_SHARE = 0.01  # at a capacity
_SYNTAX = re.compile(r"(?P<metric>ttft|tpot|itl|e2e)l?(?:\.(?P<statistic>[\w.]+))?\s*<=?\s*(?P<time>.*[a-zµμ])")


class SloLimit(NamedTuple):
    metric: str
    statistic: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.metric}.{self.statistic}<{self.seconds * 1e3:g}ms"

    @property
    def min_requests(self) -> int:
        """The fewest requests that can show whether the limit is met."""
        tail = _TAILS[self.statistic]
        return round(1 / tail) if tail else 1


def parse_limits(texts: Sequence[str]) -> list[SloLimit]:
    parts = [part.strip() for text in texts for part in text.split(",")]
    return [_parse_limit(part) for part in parts if part]


def _parse_limit(text: str) -> SloLimit:
    if match := _SYNTAX.fullmatch(text.lower()):
        statistic = match["statistic"] or _DEFAULT_STATISTIC
        statistic = _ALIASES.get(statistic, statistic)
        if statistic in _TAILS:
            return SloLimit(match["metric"], statistic, units.parse_duration(match["time"], "--slo"))
    raise UsageError(
        f"--slo cannot be {text!r}. Write it as ttft.p99<500ms, with a unit. The metrics are ttft, tpot, itl and e2e, "
        "and the statistics are mean, median, p90, p95, p99, p99.9 and max."
    )


def min_requests(limits: Sequence[SloLimit]) -> int:
    return max((limit.min_requests for limit in limits), default=0)


def most_not_good(limits: Sequence[SloLimit], goodput_limits: Mapping[str, float], requests: int) -> float:
    """Return how many of these requests can miss a limit of goodput while the SLO can still be met."""
    allowed = 0.0 if goodput_limits else math.inf
    for metric, seconds in goodput_limits.items():
        tails = [
            _TAILS[limit.statistic]
            for limit in limits
            if limit.metric == metric and limit.statistic != "mean" and limit.seconds <= seconds
        ]
        allowed += min(tails, default=math.inf) * requests + 1  # A percentile lies between two requests.
    return allowed


def misses(stats: RequestStatistics, limits: Sequence[SloLimit], is_capacity: bool) -> list[str]:
    """Describe each limit that was missed. At a capacity, nearly all requests must also have been served."""
    missed = [f"{limit} ({reason})" for limit in limits if (reason := _why_missed(stats, limit))]
    counts, failed = stats.counts, stats.failures.total()
    unserved = (failed + counts["empty"] + counts["unsent"]) / (failed + counts["completed"] + counts["unsent"])
    if is_capacity and not missed and unserved > _MAX_UNSERVED_SHARE:
        return [f"a capacity's limit of {_MAX_UNSERVED_SHARE:.0%} on requests that are not served ({unserved:.1%})"]
    return missed


def _why_missed(stats: RequestStatistics, limit: SloLimit) -> str | None:
    """Return None if the limit is met. A failed, empty or untimed request counts as infinitely slow."""
    is_between_tokens = limit.metric in ("tpot", "itl")
    untimed = {"failed": stats.failures.total(), "got an empty reply": stats.counts["empty"]}
    if is_between_tokens:
        untimed["got their reply all at once"] = stats.counts["buffered"]
    total = stats.counts["completed"] + stats.failures.total()
    untimed_share = sum(untimed.values()) / total
    causes = [f"{count / total:.1%} of the requests {cause}" for cause, count in untimed.items() if count]
    tail = _TAILS[limit.statistic]
    if untimed_share > tail:
        return ", ".join(causes)

    times = stats.times[limit.metric]
    if is_between_tokens and not len(stats.times["tpot"]):
        return "no reply was streamed in parts"
    if not len(times):
        return "no first token was streamed"
    if untimed_share:  # The untimed requests take up a part of the tail.
        seconds = times.percentile(min(100, 100 * (1 - tail) / (1 - untimed_share)))
    else:
        figures: Any = times.metric(limit.metric)
        seconds = figures[limit.statistic]
    if seconds > limit.seconds:
        return ", ".join([f"{seconds * 1e3:,.1f} ms", *causes])
    if stats.queue_growth:  # The latencies depend on how long the load lasted, and would pass any limit in time.
        return "the queue keeps growing"
    if stats.counts["pauses"]:
        return "the client was paused, so the server did not have the whole load"
    if total < limit.min_requests:
        return f"{total:,} requests are too few to tell; it takes {limit.min_requests:,}"
    return None
