"""The results of `abreast run` and `abreast.measure`."""

from typing import ClassVar

from abreast.commands.shared.run import Run
from abreast.reporting import suites
from abreast.reporting.layout import Report


class SuiteRun(Run, frozen=True, kw_only=True):
    """The result of `abreast run` on a suite."""

    is_history: ClassVar[bool] = True

    kind: str = "run"


class InProcessRun(Run, frozen=True, kw_only=True):
    """The result of `abreast.measure`."""

    kind: str = "measure"

    @property
    def has_one_case(self) -> bool:
        return True

    def report(self) -> Report:
        return suites.report(self, can_add_pairs=False)
