"""The result of `abreast compare`."""

from typing import ClassVar

from abreast.commands.saved import report
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report
from abreast.results.facts import FactDifference
from abreast.results.row import Row


class CompareRun(Run, frozen=True, kw_only=True):
    is_test: ClassVar[bool] = True
    has_base_and_head: ClassVar[bool] = True

    kind: str = "compare"
    side_by_side: bool = False
    removed: list[str] = []  # the ids of the cases that only the base has
    differences: list[FactDifference] = []  # between the two runs' machines and versions

    def removed_cases(self) -> list[str]:
        return self.removed

    def failures(self) -> list[Row]:
        """Return only what has begun to fail since the base."""
        failed = super().failures()
        failed_before = {row["id"] for row in failed if row["baseline"]}
        return [row for row in failed if row["id"] not in failed_before]

    def report(self) -> Report:
        return report.report(self, self.differences)
