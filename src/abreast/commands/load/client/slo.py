"""Service-level objectives, such as `ttft.p99<500ms`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.commands.load.client.statistics import RequestStatistics
from abreast.common import units
from abreast.common.errors import UsageError

_SHARES = {"mean": 0.0, "max": 0.0, "median": 0.5, "p90": 0.1, "p95": 0.05, "p99": 0.01, "p999": 0.001}
_MOST_LOST = 0.01  # of the requests, at a capacity
_FORM = re.compile(r"(ttft|tpot|itl|e2e)l?(?:\.([\w.]+))?\s*<=?\s*(.*[a-zµμ])")


class Objective(NamedTuple):
    metric: str
    statistic: str
    seconds: float

    def __str__(self) -> str:
        return f"{self.metric}.{self.statistic}<{self.seconds * 1e3:g}ms"

    @property
    def requests(self) -> int:
        """The fewest that can show it."""
        return round(1 / (_SHARES[self.statistic] or 0.1))


def objectives(texts: Sequence[str]) -> list[Objective]:
    """Without a statistic, p99."""
    found = []
    for text in filter(None, map(str.strip, ",".join(texts).split(","))):
        match = _FORM.fullmatch(text.lower())
        statistic = {"p50": "median", "p99.9": "p999", None: "p99"}.get(match[2], match[2]) if match else None
        if not match or statistic not in _SHARES:
            raise UsageError(
                f"--slo cannot be {text!r}. Write it as ttft.p99<500ms, with a unit: ttft, tpot, itl or e2e, "
                "and mean, median, p90, p95, p99, p99.9 or max."
            )
        found.append(Objective(match[1], statistic, units.duration(match[3], "--slo")))
    return found


def misses(tally: RequestStatistics, wanted: Sequence[Objective], is_capacity: bool) -> list[str]:
    """A capacity must also serve nearly all of its load, whatever the limits' percentiles forgive."""
    found = [f"{objective} ({miss})" for objective in wanted if (miss := _miss(tally, objective))]
    counts, failed = tally.counts, tally.failures.total()
    lost = (failed + counts["empty"] + counts["unsent"]) / (failed + counts["completed"] + counts["unsent"])
    if is_capacity and not found and lost > _MOST_LOST:
        return [f"a capacity's limit of {_MOST_LOST:.0%} on requests that are not served ({lost:.1%})"]
    return found


def _miss(tally: RequestStatistics, objective: Objective) -> str | None:
    """A request that failed, was empty or cannot be timed ranks as infinitely slow."""
    is_pace, beyond = objective.metric in ("tpot", "itl"), _SHARES[objective.statistic]
    lost = {"failed": tally.failures.total(), "got an empty reply": tally.counts["empty"]}
    lost |= {"got their reply all at once": tally.counts["buffered"]} if is_pace else {}
    total = tally.counts["completed"] + lost["failed"]
    share, times = sum(lost.values()) / total, tally.times[objective.metric]
    causes = [f"{count / total:.1%} of the requests {cause}" for cause, count in lost.items() if count]
    if share > beyond:
        return ", ".join(causes)
    if not len(tally.times["tpot"] if is_pace else times):
        return "no reply was streamed in parts" if is_pace else "no first token was streamed"
    figures: Any = times.metric()
    value = times.percentile(min(100, 100 * (1 - beyond) / (1 - share))) if share else figures[objective.statistic]
    return ", ".join([f"{value * 1e3:,.1f} ms", *causes]) if value > objective.seconds else None
