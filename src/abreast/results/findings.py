"""The kinds of finding. `--fail-on` chooses those that give exit status 1."""

from typing import Literal

Finding = Literal[
    "regression", "outputs", "requests", "slo", "golden", "inconclusive", "improvement", "removed", "loosened"
]
DEFAULT_FAIL_ON: tuple[Finding, ...] = ("regression", "outputs", "requests", "slo", "golden")
Findings = dict[Finding, list[str]]
"""The ids of the cases behind each kind of finding."""
