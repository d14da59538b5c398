"""The report of a suite's cases: measured alone, against a base, or in two saved runs."""

from collections.abc import Sequence
from functools import partial

from abreast.reporting import cases, sentences
from abreast.reporting.charts import suite_charts
from abreast.reporting.layout import Group, Report, base_report, grouped, with_scores
from abreast.reporting.tables import Cell, Line
from abreast.results.row import Row, main_metric
from abreast.results.run import RunRecord
from abreast.results.verdicts import choose_winner


def report(
    run: RunRecord,
    heading: str = "Benchmark results",
    all_notes: list[str] | None = None,
    *,
    can_add_pairs: bool = True,
) -> Report:
    groups = grouped(run, partial(_lines, run))
    said = base_report(
        run,
        heading,
        cases.PAIR_COLUMNS if run.is_pair else cases.row_columns(run),
        groups,
        partial(is_unchanged, run) if run.is_test or run.is_pair or run.smoke else lambda _: False,
        by_urgency=run.is_test,
    )
    title = sentences.sides(run) if run.is_test or run.is_pair else said.title
    return with_scores(
        said._replace(
            title=title,
            closing=_closing(run, groups, can_add_pairs),
            notes=notes(run) if all_notes is None else all_notes,
            charts=suite_charts,
        )
    )


def _lines(run: RunRecord, name: str, source: str, rows: list[Row]) -> list[Line]:
    if run.is_pair:
        return list(cases.pair_lines(run, name, rows[0], rows[-1]))
    stand_in = next((row["variant"] for row in rows[1:] if row["baseline"]), None)
    return [cases.row_line(run, name, row, source, stand_in) for row in rows]


def is_unchanged(run: RunRecord, group: Group) -> bool:
    return all(_is_unchanged(run, group, line) for line in group.lines)


def _is_unchanged(run: RunRecord, group: Group, line: Line) -> bool:
    """Runs that were measured apart can seldom show `same`, so there it is enough that nothing stands out."""
    if line.details or (line.tone != "plain" and not (run.is_measured_apart and line.verdict == "inconclusive")):
        return False
    ratio = line.cells[-1] if line.cells else Cell()
    if line.tone == "plain" or not ratio.value:
        return line.tone == "plain"
    low, high = ratio.interval or (ratio.value, ratio.value)
    is_small = abs(ratio.value - 1) <= max(group.rows[-1]["threshold"], 0.05 if low <= 1 <= high else 0)
    return is_small and high < 2 * low


def notes(run: RunRecord, suite_changes: Sequence[str] = ()) -> list[str]:
    found = list(run.notes)
    skipped = [rows[-1] for rows in run.comparisons() if {row["status"] for row in rows} == {"skipped"}]
    ran = [row for row in run.rows if row["status"] == "ok" and not row["baseline"]]
    python_cases = [row for row in ran if not row["id"].startswith("command::")]
    if run.revisions and python_cases and not any(side.get("modules") for side in run.sides):
        found.append("The benchmarks import none of the project's modules, so both sides may run the same code.")
    if any(
        row["status"] == "failed" and row.get("reason_code") in ("missing-package", "missing-module")
        for row in run.rows
    ):
        found.append("If the benchmarks need a package that the environment lacks, add it with --with PACKAGE.")
    found += suite_changes
    paired = {row["comparison"] for row in run.rows if row["baseline"] and row["status"] == "ok"}
    unchecked = [
        row
        for row in ran
        if row["outputs"] == "unchecked" and row["comparison"] in paired and "value" not in row["metrics"]
    ]
    found += sentences.by_reason("Skipped", [(row["case"], row["reason"]) for row in skipped])
    partly = [(row["case"], row["outputs_reason"]) for row in ran if row["outputs"] == "match"]
    found += sentences.by_reason("Outputs checked only in part in", partly)
    return found + sentences.by_reason(
        "Outputs unchecked in", [(row["case"], row["outputs_reason"]) for row in unchecked]
    )


def _closing(run: RunRecord, groups: list[Group], can_add_pairs: bool) -> str:
    found = sentences.counts(run)
    accepted = {
        row["id"] for row in run.rows if row["accepted"] and (row["verdict"] == "worse" or row["outputs"] == "differ")
    }
    faults = [
        (found["regression"], "regression"),
        (found["outputs"], "wrong output"),
        (found["failed"], "failure"),
        (len(accepted), "accepted change"),
    ]
    others = [
        (found["improvement"] if run.is_test else 0, "improvement"),
        (found["inconclusive"], "inconclusive case"),
        (found["removed"], "dropped case"),
        (found["loosened"], "loosened check"),
    ]
    lead = ""
    if run.is_test and not run.has_compared():
        lead = "No case ran on both sides, so nothing was compared."
    elif not (run.smoke or run.is_test) and len(groups) == 1:
        lead = _fastest(groups[0].rows)
    elif run.is_test and not (run.smoke or any(number for number, _ in faults)):
        lead = "No regression was shown." if found["inconclusive"] or run.missing_shards() else "No regressions."
    text = sentences.closing(run, lead, faults + others)
    if found["inconclusive"] and run.is_measured_apart:
        bare = any(map(_is_bare, run.rows))
        text += " A single figure has no spread to judge by: give --drift, or folders of repeated runs." if bare else ""
    elif found["inconclusive"] and run.ending == "complete" and can_add_pairs:
        text += " More --max-pairs or a wider --threshold may decide the rest."
    return text


def _is_bare(row: Row) -> bool:
    main = row["metrics"].get(main_metric(row))
    return bool(main and main["verdict"] == "inconclusive" and main["ratio"] and not main["interval"])


def _fastest(rows: list[Row]) -> str:
    """Names a winner only if it is right, and surely ahead of the baseline."""
    if len(rows) < 2 or not (winner := choose_winner(rows)):
        return ""
    best, right = winner.row, [row for row in rows if "time" in row["metrics"] and row["outputs"] != "differ"]
    verdicts = [row["metrics"]["time"]["verdict"] for row in right if not row["baseline"]]
    if best["metrics"]["time"]["verdict"] == "better":
        ratio = best["metrics"]["time"]["ratio"] or 1
        baseline = next(row for row in rows if row["baseline"])
        return f"{best['variant']} is {1 / ratio:.3g} times as fast as {baseline['variant']}."
    if best["baseline"] and all(verdict == "worse" for verdict in verdicts):
        return f"{best['variant']} is the fastest{'' if len(right) == len(rows) else ' that is right'}."
    return ""
