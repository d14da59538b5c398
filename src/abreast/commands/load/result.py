"""The result of `abreast load`."""

from typing import ClassVar

from abreast.commands.load import report
from abreast.commands.load.details import Capacity
from abreast.commands.load.points import lost_requests
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report
from abreast.results.findings import Findings


class LoadRun(Run, frozen=True, kw_only=True):
    is_history: ClassVar[bool] = True

    kind: str = "load"
    capacities: list[Capacity] = []
    plan: str = ""  # a digest, which is the same for runs that can resume each other

    def own_findings(self) -> Findings:
        found = super().own_findings()
        points = [row for row in self.rows if not row.get("is_probe")]
        found["requests"] = [row["id"] for row in points if lost_requests(row)]
        found["slo"] = [row["id"] for row in points if row.get("slo_misses")]
        found["slo"] += [capacity["block"] for capacity in self.capacities if capacity["id"] is None]
        return found

    def report(self) -> Report:
        return report.report(self, self.capacities)


RUN_TYPES = [LoadRun]
