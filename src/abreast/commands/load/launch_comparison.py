"""Compares launched configurations, which run one after another, as `abreast compare` does separate runs."""

import math

from abreast.commands.load.points import failed_share, length_ratio
from abreast.results import drift, statistics
from abreast.results.metrics import judged_metrics
from abreast.results.row import Row
from abreast.results.statistics import VerdictCriteria
from abreast.results.verdicts import row_verdict


def compare_with_first(first: Row, row: Row, comparisons: int) -> None:
    """Give a point its ratios to the same point of the first configuration. The run has so many `comparisons`."""
    names = judged_metrics(first["metrics"].keys() & row["metrics"].keys())
    if not names:
        return
    criteria = VerdictCriteria.for_ratios(row["threshold"], statistics.FALSE_ALARM_RATE / comparisons / len(names))
    slack = sum(abs(math.log(length_ratio(first, row, name))) for name in ("input_tokens", "output_tokens"))
    extra_failures = failed_share(row) - failed_share(first)
    for name in names:
        old, new = first["metrics"][name], row["metrics"][name]
        if statistic := drift.common_statistic([old, new]):
            metric = row["metrics"][name] = drift.compare(name, [old], [new], statistic, criteria, None, slack)
            # A refused request takes no time, which favours the configuration with more failures.
            if extra_failures and metric["verdict"] != ("worse" if extra_failures > 0 else "better"):
                metric["verdict"] = "inconclusive"
    row["baseline"] = False
    row["verdict"] = row_verdict(row["metrics"])
