"""The result of `abreast bisect`."""

from typing import ClassVar

from abreast.commands.bisect import report
from abreast.commands.bisect.details import Culprit
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report


class BisectRun(Run, frozen=True, kw_only=True):
    has_base_and_head: ClassVar[bool] = True
    shares_table: ClassVar[bool] = False

    kind: str = "bisect"
    culprits: list[Culprit] = []

    def report(self) -> Report:
        return report.report(self, self.culprits)
