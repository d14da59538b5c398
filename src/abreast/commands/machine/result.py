"""The result of `abreast machine`."""

from typing import ClassVar

from abreast.commands.machine import report
from abreast.commands.machine.details import NoiseCheck
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report


class MachineRun(Run, frozen=True, kw_only=True):
    shares_table: ClassVar[bool] = False

    kind: str = "machine"
    noise: list[NoiseCheck] = []

    def report(self) -> Report:
        return report.report(self, self.noise)
