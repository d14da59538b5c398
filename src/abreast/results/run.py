"""The data that every command's run has, and the findings and exit status that follow from it."""

from itertools import zip_longest
from typing import Any, ClassVar, Literal, Self, TypedDict, get_args

import msgspec

from abreast.common.errors import AbreastError
from abreast.common.notes import UNCODED, Note
from abreast.results.findings import Finding, Findings
from abreast.results.metrics import SIGNS
from abreast.results.row import Row, Samples, main_metric
from abreast.results.sides import SideFacts
from abreast.results.statistics import MIN_PAIRS

FORMAT = "abreast-run"
VERSION = 2

Ending = Literal["complete", "unfinished", "interrupted", "out of time"]


class Shard(TypedDict):
    """One part of a suite that was split with `--shard` or `--cluster`."""

    number: int  # from 1
    of: int
    suite: str  # a digest of what all the suite's shards have in common
    places: dict[str, int]  # the position of each of its comparisons in the whole suite


class RunRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The rows, samples and machine facts of a run.

    Each command subclasses `abreast.Run`, which is this class with the ability to print and save itself. The subclass
    adds that command's own fields and overrides the rules below, so no code needs to test `kind`.
    """

    is_test: ClassVar[bool] = False
    """Whether being worse than the baseline is a finding. Elsewhere it is only a result."""
    has_base_and_head: ClassVar[bool] = False
    """Whether two sides are shown as the base and the head of one line."""
    shares_table: ClassVar[bool] = True
    """Whether `abreast report` may put several runs of this kind into one table."""
    is_history: ClassVar[bool] = False
    """Whether the run's figures belong in a history, and so in a team's store."""

    format: str = FORMAT
    version: int = VERSION
    kind: str  # the command; it selects the subclass when a saved run is opened
    tool: str = "abreast"  # the tool that measured it
    label: str = ""  # its name among the sources of a combined run
    started: str  # empty where another tool's file does not say
    seconds: float = 0.0
    smoke: bool = False
    revisions: bool = False  # the sides are versions of the code, not environments
    side_by_side: bool = True  # its ratios come from sides that were measured in alternation
    ending: Ending = "unfinished"
    machine: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    sides: list[SideFacts] = []
    fail_on: list[Finding] = []
    notes: list[str] = []  # add one with `add_note`
    note_codes: list[str] = []  # one for each note
    shards: list[Shard] = []
    is_merged: bool = False  # it stands for the whole suite of its shards
    is_unstored: bool = False  # it could not be added to the store that was asked for
    sources: list[RunRecord] = []  # the runs that were combined into this one, without their rows and samples
    rows: list[Row] = []
    samples: list[Samples] = []

    def add_note(self, code: str, text: str) -> None:
        """Add a note about the whole run, unless it is there already."""
        if text not in self.notes:
            self.note_codes[:] = [*(note.code for note in self.coded_notes()), code]
            self.notes.append(text)

    def coded_notes(self) -> list[Note]:
        return [Note(*pair) for pair in zip_longest(self.note_codes, self.notes, fillvalue=UNCODED)]

    @property
    def is_two_sided(self) -> bool:
        """Whether each case has a base and a head."""
        return self.has_base_and_head and len(self.sides) == 2

    @property
    def is_measured_apart(self) -> bool:
        """Whether the base and the head of a test come from separate runs."""
        return self.is_test and not self.side_by_side

    @property
    def has_one_case(self) -> bool:
        """Whether the rows are variants of a single case, so that a report need not repeat its name."""
        return False

    def parts(self) -> list[Self]:
        """Return the runs that were combined into this one, each with its rows, or else this run alone."""
        parts: dict[str, Any] = {run.label: msgspec.structs.replace(run, rows=[], samples=[]) for run in self.sources}
        if not parts:
            return [self]
        for row in self.rows:
            parts[row["source"]].rows.append(row)
        for samples in self.samples:
            parts[samples["source"]].samples.append(samples)
        return list(parts.values())

    def sections(self) -> list[Self]:
        """Return one run for each table. There are several only when different kinds of run were combined."""
        return [self]

    def comparisons(self) -> list[list[Row]]:
        """Return the rows in the groups that were compared with each other."""
        groups: dict[tuple[str | None, str], list[Row]] = {}
        for row in self.rows:
            groups.setdefault((row.get("source"), row["comparison"]), []).append(row)
        return list(groups.values())

    def findings(self) -> Findings:
        """Return the ids behind each kind of finding. Accepted changes are left out."""
        if not self.sources:
            return self.single_run_findings()
        by_part = [part.findings() for part in self.parts()]
        findings = {kind: [case for part in by_part for case in part[kind]] for kind in by_part[0]}
        if self.shards:  # Every shard lists all that the head did to the suite.
            return {kind: list(dict.fromkeys(cases)) for kind, cases in findings.items()}
        return findings

    def single_run_findings(self) -> Findings:
        """Return the findings of a run that is not a combination. A command extends this with its own kinds."""
        findings: Findings = {kind: [] for kind in get_args(Finding)}
        for row in self.rows:
            if row["accepted"] is not None or self._is_base(row):  # A change is not to blame for its base's faults.
                continue
            is_wrong = row["outputs"] == "differ"
            if is_wrong and not row.get("lossy"):
                findings["outputs"].append(row["id"])
            if row["verdict"] == "worse" and self.is_test:
                findings["regression"].append(row["id"])
            elif row["verdict"] == "better" and not is_wrong:
                findings["improvement"].append(row["id"])
            elif row["verdict"] == "inconclusive" and not is_wrong:
                findings["inconclusive"].append(row["id"])
        findings["removed"] = self.removed_cases() + self._newly_skipped()
        return findings

    def removed_cases(self) -> list[str]:
        """Return the ids of the cases that the base has and the head lacks."""
        return []

    def _is_base(self, row: Row) -> bool:
        return self.is_test and row["variant"] == "base"

    def _newly_skipped(self) -> list[str]:
        """Return the cases that ran on the base, and that the head skips."""
        if self.ending != "complete":
            return []
        ran = {row["id"] for row in self.rows if self._is_base(row) and row["status"] == "ok"}
        return [row["id"] for row in self.rows if row["status"] in ("skipped", "unsupported") and row["id"] in ran]

    def failures(self) -> list[Row]:
        """Return the rows that failed or timed out, apart from probes, which overload a server on purpose."""
        return [row for row in self.rows if row["status"] in ("failed", "timeout") and not row.get("is_probe")]

    def cut_short(self) -> list[str]:
        """Return the ids of the cases that `--max-time` left unmeasured, or with a likely regression unconfirmed."""
        if self.ending != "out of time":
            return []
        rows = [row for row in self.rows if row["accepted"] is None and not self._is_base(row)]
        return list(dict.fromkeys(row["id"] for row in rows if self._lacks_answer(row)))

    def _lacks_answer(self, row: Row) -> bool:
        if row.get("reason_code") == "not-measured":
            return True
        if not self.is_test or row["verdict"] != "inconclusive":
            return False
        metric = row["metrics"][main_metric(row)]
        if metric["ratio"] is None or metric.get("processes", MIN_PAIRS) < MIN_PAIRS:
            return True
        return SIGNS[metric["better"]] * (metric["ratio"] - 1) > row["threshold"]

    def has_compared(self) -> bool:
        """Return whether any case ran both on its baseline and on another side."""
        ran = [row for row in self.rows if row["status"] == "ok"]
        baselines = {row["comparison"] for row in ran if row["baseline"]}
        return any(row["comparison"] in baselines for row in ran if not row["baseline"])

    @property
    def is_one_shard(self) -> bool:
        return len(self.shards) == 1 and not self.is_merged

    def missing_shards(self) -> str | None:
        """Return a message if the shards that were merged do not make up their whole suite."""
        if not self.is_merged:
            return None
        suites: dict[tuple[int, str], set[int]] = {}
        for shard in self.shards:
            suites.setdefault((shard["of"], shard["suite"]), set()).add(shard["number"])
        for (total, _), numbers in suites.items():
            if missing := ", ".join(str(number) for number in range(1, total + 1) if number not in numbers):
                cause = " The other shards come from other cases, commits or commands." if len(suites) > 1 else ""
                return f"This is not the whole suite. It lacks shard {missing} of {total}.{cause}"
        return None

    def _has_no_result(self) -> bool:
        if self.is_one_shard and self.ending == "complete":  # A shard's few cases may all be skipped.
            return False
        if self.is_test and not self.revisions:
            return not self.has_compared()
        return not any(row["status"] == "ok" for row in self.rows)

    @property
    def exit_status(self) -> int:
        """Return the exit status: 0, 1 for a finding, or 3 if a case failed or was cut short, or nothing ran."""
        if self.failures() or self.cut_short() or self.is_unstored or self.missing_shards() or self._has_no_result():
            return AbreastError.exit_status
        findings = self.findings()
        return int(any(findings[kind] for kind in self.fail_on))
