"""The result of `abreast ab`."""

from typing import ClassVar

from abreast.commands.ab import report
from abreast.commands.ab.details import Loosened
from abreast.commands.shared.run import Run
from abreast.reporting.layout import Report
from abreast.results.findings import Findings


class AbRun(Run, frozen=True, kw_only=True):
    is_test: ClassVar[bool] = True
    has_base_and_head: ClassVar[bool] = True
    is_history: ClassVar[bool] = True

    kind: str = "ab"
    removed: list[str] = []  # the ids of the cases that the head dropped
    loosened: list[Loosened] = []  # the checks that the head changed
    accepted: dict[str, str] = {}  # the reason from --accept, by id

    def removed_cases(self) -> list[str]:
        return self.removed

    def single_run_findings(self) -> Findings:
        findings = super().single_run_findings()
        findings["removed"] = [case for case in findings["removed"] if case not in self.accepted]
        findings["loosened"] = [change["case"] for change in self.loosened if change["case"] not in self.accepted]
        return findings

    def report(self) -> Report:
        return report.report(self, self.loosened, self.accepted)
