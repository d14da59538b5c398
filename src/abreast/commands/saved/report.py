"""The report of `abreast compare`."""

from collections.abc import Sequence

from abreast.reporting import suites
from abreast.reporting.layout import Report
from abreast.results.facts import FactDifference
from abreast.results.run import RunRecord


def report(run: RunRecord, differences: Sequence[FactDifference]) -> Report:
    notes = [f"{difference['fact']} differs: {difference['base']} → {difference['head']}" for difference in differences]
    notes += suites.notes(run, [f"Only in the base: {case}" for case in run.removed_cases()])
    return suites.report(run, "Comparison of saved runs", notes)
