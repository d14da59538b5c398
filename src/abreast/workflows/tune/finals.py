"""Measures each case's finalists and its default afresh, side by side, and names the winner."""

import math
from typing import Any, NamedTuple

from abreast.engine.contest import MEMORIES, Contest, Lane
from abreast.engine.processes import ProcessCrew
from abreast.engine.trials import Limits, Trials
from abreast.results.row import NO_VARIANT, SIGNS, Row, figure
from abreast.results.run import Run
from abreast.worker.protocol import CaseInfo, Failure
from abreast.worker.space import Config
from abreast.workflows import roofline
from abreast.workflows.session import Session
from abreast.workflows.tune.plan import variant

_FINALISTS = 3


class Winner(NamedTuple):
    case: CaseInfo
    name: str
    knobs: Config
    stamp: dict[str, Any] | None


def decide(session: Session, crew: ProcessCrew, contests: list[Contest], metric: str) -> tuple[Run, list[Winner]]:
    run = session.measure(contests, crew)
    crew.stop()
    session.supervisor.deadline, winners = math.inf, []
    for contest, rows in zip(contests, run.comparisons(), strict=True):
        if row := _winner(rows, metric, run.ending == "complete"):
            trials = Trials(crew, contest, metric, Limits(None, None), session.place.home, session.supervisor.scratch)
            winners.append(Winner(contest.lanes[0].case, row["case"], row["knobs"], trials.stamp(row["knobs"])))
    return roofline.add(session, run, contests, crew), winners


def finalists(case: CaseInfo, name: str, default: Config | None, ranked: list[Config]) -> list[Lane]:
    """The default comes first, as the baseline, if it ran and was right."""
    configs = [own for own in ranked if own == default] + [own for own in ranked if own != default][:_FINALISTS]
    lanes = [
        Lane(slot, case._replace(knobs=config), name, NO_VARIANT if config == default else variant(config))
        for slot, config in enumerate(configs)
    ]
    return lanes or [Lane(0, case, name, NO_VARIANT, Failure("failed", "No trial succeeded."))]


def _winner(rows: list[Row], name: str, is_complete: bool) -> Row | None:
    """The best of those that are right. The default stays unless that is surely better."""
    right = [row for row in rows if name in row["metrics"] and row["outputs"] != "differ"]
    has_default = bool(right) and right[0]["variant"] == NO_VARIANT
    if not right or not (has_default or (is_complete and all(row["outputs"] != "differ" for row in rows))):
        return None
    sign = SIGNS[right[0]["metrics"][name]["better"]]
    best = min(right, key=lambda row: sign * (figure(row["metrics"][name]) or 0))
    metric = best["metrics"][name]
    ends = metric["interval"] or [(name in MEMORIES and metric["ratio"]) or 1]
    if not has_default or all(sign * (end - 1) < 0 for end in ends):
        return best
    return right[0] if is_complete else None
