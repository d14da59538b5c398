"""The result of `abreast tune`."""

from typing import Any, ClassVar

from abreast.commands.shared.run import Run
from abreast.commands.tune import report
from abreast.commands.tune.details import SearchSummary
from abreast.reporting.layout import Report


class TuneRun(Run, frozen=True, kw_only=True):
    shares_table: ClassVar[bool] = False

    kind: str = "tune"
    best: dict[str, dict[str, Any]] = {}  # the winning knobs, by case
    searches: list[SearchSummary] = []

    @property
    def has_one_case(self) -> bool:
        return len(self.searches) == 1

    def report(self) -> Report:
        return report.report(self, self.searches, self.best)
