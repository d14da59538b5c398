"""Service-level objectives, such as `ttft.p99<500ms`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from abreast.results.points import lost_share
from abreast.results.run import Row
from abreast.worker import units
from abreast.worker.errors import UsageError

_SHARES = {"mean": 0.0, "max": 0.0, "median": 0.5, "p90": 0.1, "p95": 0.05, "p99": 0.01, "p999": 0.001}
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


def misses(row: Row, wanted: Sequence[Objective]) -> list[str]:
    """A failed request has missed every limit."""
    found = []
    for objective in wanted:
        figures: Any = row["metrics"].get(objective.metric, {})
        value = figures.get(objective.statistic)
        if lost_share(row) > _SHARES[objective.statistic]:
            found.append(f"{objective} ({lost_share(row):.1%} of the requests failed)")
        elif value is None and objective.metric == "ttft":
            found.append(f"{objective} (no first token was streamed)")
        elif value is not None and value > objective.seconds:
            found.append(f"{objective} ({value * 1e3:,.1f} ms)")
    return found
