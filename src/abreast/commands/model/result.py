"""The result of `abreast model`."""

from typing import ClassVar

from abreast.commands.model import report
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report


class ModelRun(Run, frozen=True, kw_only=True):
    is_history: ClassVar[bool] = True

    kind: str = "model"

    def report(self) -> Report:
        return report.report(self)
