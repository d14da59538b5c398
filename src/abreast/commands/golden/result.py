"""The result of `abreast golden`."""

from abreast.commands.golden import report
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report
from abreast.results.findings import Findings


class GoldenRun(Run, frozen=True, kw_only=True):
    """The result of recording or checking goldens."""

    kind: str = "golden"

    def single_run_findings(self) -> Findings:
        findings = super().single_run_findings()
        findings["golden"] = [row["id"] for row in self.rows if row.get("golden") in ("missing", "refused")]
        return findings

    def report(self) -> Report:
        return report.check_report(self)


class GoldenDiffRun(Run, frozen=True, kw_only=True):
    """The goldens that a branch added, removed or changed."""

    kind: str = "golden diff"

    def report(self) -> Report:
        return report.diff_report(self)


class GoldenPruneRun(Run, frozen=True, kw_only=True):
    """The goldens whose benchmark or test is gone."""

    kind: str = "golden prune"

    def report(self) -> Report:
        return report.prune_report(self)


class GoldenCoverageRun(Run, frozen=True, kw_only=True):
    """A row for each torch operator, whose `params` count the goldens that run it."""

    kind: str = "golden coverage"

    def report(self) -> Report:
        return report.coverage_report(self)
