"""The result of `abreast history`."""

from typing import ClassVar

from abreast.commands.history import report
from abreast.commands.history.details import Change, History, TimelinePoint, Trend
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report


class HistoryRun(Run, frozen=True, kw_only=True):
    shares_table: ClassVar[bool] = False

    kind: str = "history"
    timeline: list[TimelinePoint] = []
    trends: list[Trend] = []
    changes: list[Change] = []

    def report(self) -> Report:
        return report.report(self, History(self.timeline, self.trends, self.changes))
