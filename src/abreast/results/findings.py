"""What in a Run is a finding or a failure, and the exit status that follows."""

from typing import TYPE_CHECKING, Literal

from abreast.results.row import Row
from abreast.results.statistics import Verdict

if TYPE_CHECKING:
    from abreast.results.run import Run

Finding = Literal[
    "regression", "outputs", "requests", "slo", "golden", "inconclusive", "improvement", "removed", "loosened"
]
DEFAULT_FAIL_ON: tuple[Finding, ...] = ("regression", "outputs", "requests", "slo", "golden")


def of(run: Run) -> dict[Finding, list[str]]:
    if run.sources:
        each = list(map(of, run.parts()))
        every = {kind: [case for found in each for case in found[kind]] for kind in each[0]}
        # Each shard lists all that the head did to the suite.
        return {kind: list(dict.fromkeys(cases)) if run.shards else cases for kind, cases in every.items()}
    judged = [row for row in run.rows if run.kind == "load" and not row.get("is_probe")]
    found: dict[Finding, list[str]] = {
        "regression": [],
        "outputs": [],
        "requests": [row["id"] for row in judged if "failed" in row["metrics"] and row["metrics"]["failed"]["value"]],
        "slo": [row["id"] for row in judged if row.get("slo_misses")]
        + [found["block"] for found in run.capacities if found["id"] is None],
        "golden": [row["id"] for row in run.rows if row.get("golden") in ("missing", "refused")],
        "inconclusive": [],
        "improvement": [],
        "removed": [case for case in run.removed + _newly_skipped(run) if case not in run.accepted],
        "loosened": [change["case"] for change in run.loosened if change["case"] not in run.accepted],
    }
    kinds: dict[Verdict | None, Finding] = {"inconclusive": "inconclusive", "better": "improvement"}
    if run.is_test:
        kinds["worse"] = "regression"
    for row in run.rows:
        if row["accepted"] is None and not _is_past(run, row):
            if row["verdict"] in kinds and (row["outputs"] != "differ" or row["verdict"] == "worse"):
                found[kinds[row["verdict"]]].append(row["id"])
            if row["outputs"] == "differ" and not row.get("lossy"):
                found["outputs"].append(row["id"])
    return found


def _is_past(run: Run, row: Row) -> bool:
    """A pull request is not to blame for its base's faults."""
    return run.is_test and row["variant"] == "base"


def _newly_skipped(run: Run) -> list[str]:
    """The cases that ran on the base, and that the head skips."""
    ran = {row["id"] for row in run.rows if _is_past(run, row) and row["status"] == "ok"}
    skipped = [row["id"] for row in run.rows if row["status"] in ("skipped", "unsupported") and row["id"] in ran]
    return skipped if run.ending == "complete" else []


def has_compared(run: Run) -> bool:
    """Whether any case ran on its baseline and on another side."""
    ran = [
        {row["comparison"] for row in run.rows if row["status"] == "ok" and row["baseline"] is first}
        for first in (True, False)
    ]
    return bool(ran[0] & ran[1])


def failures(run: Run) -> list[Row]:
    """The rows that failed or timed out. Between saved runs, only what has begun to fail counts."""
    failed = [row for row in run.rows if row["status"] in ("failed", "timeout") and not row.get("is_probe")]
    before = {row["id"] for row in failed if row["baseline"] and run.kind == "compare"}
    return [row for row in failed if row["id"] not in before]


def is_one_shard(run: Run) -> bool:
    return len(run.shards) == 1 and not run.is_merged


def gap(run: Run) -> str | None:
    """Why the shards that were merged do not make up their suite."""
    held: dict[tuple[int, str], set[int]] = {}
    for shard in run.shards if run.is_merged else ():
        held.setdefault((shard["of"], shard["suite"]), set()).add(shard["number"])
    for (total, _), numbers in held.items():
        if missing := ", ".join(str(number) for number in range(1, total + 1) if number not in numbers):
            cause = " The others are of other cases, commits or commands." * (len(held) > 1)
            return f"This is not the whole suite. It lacks shard {missing} of {total}.{cause}"
    return None


def exit_status(run: Run) -> int:
    has_run = any(row["status"] == "ok" for row in run.rows)
    is_vain = not has_run or (run.is_test and not run.revisions and not has_compared(run))
    may_be_vain = is_one_shard(run) and run.ending == "complete"  # its few cases may all be skipped
    if failures(run) or run.is_unstored or gap(run) or (is_vain and not may_be_vain):
        return 3
    found = of(run)
    return int(any(found[kind] for kind in run.fail_on))
