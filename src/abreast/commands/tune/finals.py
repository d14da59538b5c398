"""Measures each case's finalists and its default afresh, side by side, and names the winner."""

import math
from typing import Any, NamedTuple

from abreast.commands.shared import roofline
from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession
from abreast.commands.tune.plan import config_label
from abreast.commands.tune.trials import Limits, Trials
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.process_pool import ProcessPool
from abreast.results.metrics import MEMORY_METRICS, SIGNS
from abreast.results.row import NO_VARIANT, Row, figure
from abreast.worker.protocol import CaseInfo, Failure
from abreast.worker.space import Config

_FINALISTS = 3


class WinningConfig(NamedTuple):
    case: CaseInfo
    name: str
    knobs: Config
    stamp: dict[str, Any] | None


def decide(
    session: SuiteSession, pool: ProcessPool, comparisons: list[Comparison], metric: str
) -> tuple[Run, list[WinningConfig]]:
    run = session.measure(comparisons, pool)
    pool.stop()
    session.supervisor.deadline, winners = math.inf, []
    for comparison, rows in zip(comparisons, run.comparisons(), strict=True):
        if row := _winner(rows, metric, run.ending == "complete"):
            trials = Trials(
                pool, comparison, metric, Limits(None, None), session.location.home, session.supervisor.scratch
            )
            winners.append(
                WinningConfig(comparison.variants[0].case, row["case"], row["knobs"], trials.stamp(row["knobs"]))
            )
    return roofline.add(session, run, comparisons, pool), winners


def finalists(case: CaseInfo, name: str, default: Config | None, ranked: list[Config]) -> list[Variant]:
    """The default comes first, as the baseline, if it ran and was right."""
    configs = [own for own in ranked if own == default] + [own for own in ranked if own != default][:_FINALISTS]
    variants = [
        Variant(slot, case._replace(knobs=config), name, NO_VARIANT if config == default else config_label(config))
        for slot, config in enumerate(configs)
    ]
    return variants or [Variant(0, case, name, NO_VARIANT, Failure("failed", "No trial succeeded."))]


def _winner(rows: list[Row], name: str, is_complete: bool) -> Row | None:
    """The best of those that are right. The default stays unless that is surely better."""
    right = [row for row in rows if name in row["metrics"] and row["outputs"] != "differ"]
    has_default = bool(right) and right[0]["variant"] == NO_VARIANT
    if not right or not (has_default or (is_complete and all(row["outputs"] != "differ" for row in rows))):
        return None
    sign = SIGNS[right[0]["metrics"][name]["better"]]
    best = min(right, key=lambda row: sign * (figure(row["metrics"][name]) or 0))
    metric = best["metrics"][name]
    ends = metric["interval"] or [(name in MEMORY_METRICS and metric["ratio"]) or 1]
    if not has_default or all(sign * (end - 1) < 0 for end in ends):
        return best
    return right[0] if is_complete else None
