"""The result of `abreast load`."""

from typing import ClassVar

from abreast.commands.load.details import Capacity
from abreast.commands.load.points import failed_requests
from abreast.commands.load.report import load_report
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report
from abreast.results.findings import Findings


class LoadRun(Run, frozen=True, kw_only=True):
    is_history: ClassVar[bool] = True

    kind: str = "load"
    capacities: list[Capacity] = []
    plan: str = ""  # a digest, which is the same for runs that can resume each other
    is_gate: bool = False  # `--fail-on regression` was given, so a worse server is a finding and not only a result

    def single_run_findings(self) -> Findings:
        findings = super().single_run_findings()
        points = [row for row in self.rows if not row.get("is_probe")]
        findings["requests"] = [row["id"] for row in points if failed_requests(row)]
        findings["slo"] = [row["id"] for row in points if row.get("slo_misses")]
        findings["slo"] += [capacity["block"] for capacity in self.capacities if capacity["id"] is None]
        if self.is_gate:
            findings["regression"] = [row["id"] for row in points if row["verdict"] == "worse"]
        return findings

    def report(self) -> Report:
        return load_report(self, self.capacities, self.is_gate)
