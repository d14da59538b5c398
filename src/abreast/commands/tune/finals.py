"""Measures each case's finalists and its default afresh, side by side, and names the winner."""

import logging
import math
from typing import NamedTuple

from abreast.commands.shared import roofline
from abreast.commands.shared.run import Run
from abreast.commands.shared.session import SuiteSession
from abreast.commands.tune.plan import config_label
from abreast.commands.tune.trials import TrialMeasurer, TrialTimeouts
from abreast.engine.comparison import Comparison, Variant
from abreast.engine.process_pool import ProcessPool
from abreast.results.row import NO_VARIANT, Row
from abreast.results.verdicts import choose_winner
from abreast.worker.protocol import CaseInfo, Failure
from abreast.worker.space import Config
from abreast.worker.winners import Stamp

logger = logging.getLogger(__name__)

_FINALISTS = 3  # The best trial is partly luck, so its closest rivals are measured again too.


class WinningConfig(NamedTuple):
    case: CaseInfo
    name: str
    knobs: Config
    stamp: Stamp | None  # None if the configuration failed when it was set up for its stamp
    is_on_gpu: bool


def finalists(case: CaseInfo, name: str, default: Config | None, ranked: list[Config]) -> list[Variant]:
    """Return the best of the successful configurations as variants. The default is the baseline, if it succeeded."""
    if not ranked:
        return failed_search(case, name, "No trial succeeded.")
    configs = [config for config in ranked if config != default][:_FINALISTS]
    if default is not None and default in ranked:
        configs.insert(0, default)
    return [
        Variant(slot, case._replace(knobs=config), name, NO_VARIANT if config == default else config_label(config))
        for slot, config in enumerate(configs)
    ]


def failed_search(case: CaseInfo, name: str, reason: str) -> list[Variant]:
    """Return what stands in for the finalists of a case that has none."""
    return [Variant(0, case, name, NO_VARIANT, Failure("failed", reason))]


def run_finals(
    session: SuiteSession, pool: ProcessPool, comparisons: list[Comparison], metric: str
) -> tuple[Run, list[WinningConfig]]:
    """Measure the finalists, and return the run with the winner of each case that has one."""
    run = session.measure(comparisons, pool)
    pool.stop()
    session.supervisor.deadline = math.inf  # A confirmed winner is stamped even if --max-time has run out.
    winners = []
    for comparison, rows in zip(comparisons, run.comparisons(), strict=True):
        row = confirmed_winner(rows, metric, run.ending == "complete")
        if row is None:
            logger.info("%s has no confirmed winner.", comparison.id)
            continue
        logger.info("%s is won by %s.", comparison.id, row["variant"])
        measurer = TrialMeasurer(
            pool, comparison, metric, TrialTimeouts(), session.location.project_dir, session.supervisor.scratch
        )
        knobs = row["knobs"]
        is_on_gpu = "gpu" in row.get("runtime", {})
        case = comparison.variants[0].case
        winners.append(WinningConfig(case, row["case"], knobs, measurer.stamp_of(knobs), is_on_gpu))
    return roofline.add_bounds(session, run, comparisons, pool), winners


def confirmed_winner(rows: list[Row], metric: str, is_complete: bool) -> Row | None:
    """Return the best finalist, or the default unless that finalist is surely better. Return None if it is unclear."""
    winner = choose_winner(rows, metric)
    if winner is None:
        return None
    default = rows[0]
    is_default_right = default["variant"] == NO_VARIANT and choose_winner([default], metric) is not None
    if not is_default_right:
        # Without the default, finalists that disagree do not show which of them is wrong.
        all_agree = all(row["outputs"] != "differ" for row in rows)
        return winner.row if is_complete and all_agree else None
    if winner.row is not default and default not in winner.ties:
        return winner.row
    return default if is_complete else None
