"""The result of `abreast golden`."""

from abreast.commands.golden import report
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report
from abreast.results.findings import Findings


class GoldenRun(Run, frozen=True, kw_only=True):
    """The result of recording or checking goldens."""

    kind: str = "golden"

    def own_findings(self) -> Findings:
        found = super().own_findings()
        found["golden"] = [row["id"] for row in self.rows if row.get("golden") in ("missing", "refused")]
        return found

    def report(self) -> Report:
        return report.check_report(self)


class GoldenDiffRun(Run, frozen=True, kw_only=True):
    kind: str = "golden diff"

    def report(self) -> Report:
        return report.diff_report(self)


class GoldenPruneRun(Run, frozen=True, kw_only=True):
    kind: str = "golden prune"

    def report(self) -> Report:
        return report.prune_report(self)


class GoldenCoverageRun(Run, frozen=True, kw_only=True):
    kind: str = "golden coverage"

    def report(self) -> Report:
        return report.coverage(self)


RUN_TYPES = [GoldenRun, GoldenDiffRun, GoldenPruneRun, GoldenCoverageRun]
