"""The tables of `abreast model`: one for each model and batch size, with speed and accuracy side by side."""

from collections.abc import Sequence

from abreast.reporting import cases, numbers, sentences
from abreast.reporting.charts import suite_charts
from abreast.reporting.layout import Report, base_report, group_rows, tables_by_group, with_scores
from abreast.reporting.tables import SHARE, Cell, Column, Line, change, statistic
from abreast.results.row import Metric, Row, metric_value
from abreast.results.run import RunRecord
from abreast.results.verdicts import choose_winner

_COLUMNS = (
    Column("mean"),
    Column("median", rank=9),
    Column("p99", rank=3),
    Column("items", rank=2),
    Column("error"),
    Column("max error", rank=4),
    Column("top-1", rank=1),
    Column("build", rank=5),
    Column("first call", rank=7),
    Column("memory", rank=5),
    Column("device memory", rank=5),
    Column("ran on", rank=6, is_text=True),
    Column("change"),
)
_SCIENTIFIC_BELOW = 1e-3  # A smaller error is written as 3e-5, to keep its column narrow.
_SMALL_SPEEDUP = 1.5  # A smaller one gets three digits, so that 1.04 does not read as 1.0.
_MAX_UNSUPPORTED_NAMES = 12  # This is enough to name every built-in backend.


def report(run: RunRecord) -> Report:
    groups = group_rows(run, _lines)
    counts = sentences.counts(run)
    winners = " ".join(filter(None, (_winner_sentence(group.rows) for group in groups)))
    model_report = base_report(run, "Backends and precisions", _COLUMNS, groups)._replace(
        title=sentences.names_or_count(dict.fromkeys(row.get("group", "") for row in run.rows), "model"),
        environment=sentences.environment(run, every_version=True),
        closing=sentences.closing(run, winners, [(counts["outputs"], "wrong output"), (counts["failed"], "failure")]),
        tables=tables_by_group(_COLUMNS, groups, "variant", hidden="unsupported"),
        full_tables=tables_by_group(_COLUMNS, groups, "variant"),
        notes=_notes(run),
        charts=suite_charts,
    )
    return with_scores(model_report, needs_groups=True)


def _lines(name: str, source: str, rows: Sequence[Row]) -> list[Line]:
    """Return the lines of one comparison: the fastest first, then the failed rows, then the unsupported ones."""
    ordered = sorted(
        rows, key=lambda row: (row["status"] != "ok", row["status"] == "unsupported", metric_value(row, "time"))
    )
    heading = f"{name} ({source})" if source else name
    return [_line(row, is_alone=len(rows) == 1)._replace(parent=heading) for row in ordered]


def _line(row: Row, is_alone: bool) -> Line:
    time = row["metrics"].get("time")
    verdict, tone = cases.metric_verdict_words("time", time, False)
    if row["baseline"] and time and not is_alone:
        verdict = "baseline"
    line = cases.with_row_status(Line(row["variant"], _cells(row), verdict, tone), row, row["notes"])
    if row["outputs"] != "differ" or row["status"] != "ok":
        return line
    if row.get("lossy"):
        return line._replace(verdict="too lossy", tone="unsure")
    return line._replace(verdict="WRONG")


def _cells(row: Row) -> list[Cell]:
    """Return the row's cell for each of `_COLUMNS`."""
    metrics = row["metrics"]
    time = metrics.get("time")
    return [
        statistic(time),
        statistic(time, "median"),
        statistic(time, "p99"),
        statistic(metrics.get("items_per_s")),
        _error_cell(metrics.get("relative_error")),
        _error_cell(metrics.get("max_error")),
        _agreement_cell(metrics.get("top1_agreement")),
        statistic(metrics["build_time"]) if metric_value(row, "build_time") else Cell(),
        statistic(metrics.get("first_call_time")),
        statistic(metrics.get("peak_memory")),
        statistic(metrics.get("device_memory")),
        _runtime_cell(row),
        change(time["ratio"], time["interval"]) if time else Cell(),
    ]


def _error_cell(metric: Metric | None) -> Cell:
    if metric is None:
        return Cell("", None, digits=2)
    error = metric["value"]
    if 0 < error < _SCIENTIFIC_BELOW:
        return Cell(f"{error:.0e}".replace("e-0", "e-"), error, digits=2)
    return Cell(f"{error:.2g}", error, digits=2)


def _agreement_cell(metric: Metric | None) -> Cell:
    if metric is None:
        return Cell()
    share = metric["value"]
    return Cell(f"{share:.0%}" if share in (0, 1) else f"{share:.1%}", share, SHARE)


def _runtime_cell(row: Row) -> Cell:
    runtime = row.get("runtime", {})
    parts = [runtime.get("device"), runtime.get("provider"), runtime.get("autocast") or runtime.get("precision")]
    if threads := runtime.get("threads"):
        parts.append(numbers.count(threads, "thread"))
    return Cell(", ".join(str(part) for part in parts if part))


def _has_random_inputs(row: Row) -> bool:
    return row.get("runtime", {}).get("inputs") == "random"


def _is_known_to_be_right(row: Row) -> bool:
    """Return whether the row may win. Random inputs do not show that a lossy row is accurate enough."""
    has_real_inputs = row.get("runtime", {}).get("inputs") == "real"
    return row["outputs"] == "match" and (has_real_inputs or not row.get("lossy"))


def _winner_sentence(rows: Sequence[Row]) -> str:
    """Return the sentence that names the fastest right row of a comparison, and the rows that tie with it."""
    if not any("time" in row["metrics"] for row in rows):
        return ""
    name = rows[0]["case"]
    winner = choose_winner([row for row in rows if _is_known_to_be_right(row)])
    if winner is None:
        return f"{name}: no row is known to be right."
    time = winner.row["metrics"]["time"]
    text = f"{name}: {winner.row['variant']} is the fastest whose outputs match, at {statistic(time).text}"
    if time["verdict"] == "better" and time["ratio"]:
        speedup = 1 / time["ratio"]
        digits = 3 if speedup < _SMALL_SPEEDUP else 2
        baseline = next(row for row in rows if row["baseline"])
        text += f", {numbers.significant(speedup, digits)} times as fast as {baseline['variant']}"
    if winner.ties:
        text += f"; it cannot be told from {' or '.join(row['variant'] for row in winner.ties)}"
    return f"{text}."


def _notes(run: RunRecord) -> list[str]:
    unsupported = [(row["variant"], row["reason"]) for row in run.rows if row["status"] == "unsupported"]
    unchecked = [(row["case"], row["outputs_reason"]) for row in run.rows if row["outputs"] == "unchecked"]
    notes = [
        *run.notes,
        *sentences.by_reason("Unsupported:", unsupported, _MAX_UNSUPPORTED_NAMES),
        *sentences.by_reason("Unchecked:", unchecked),
    ]
    measured = [row for row in run.rows if row["status"] == "ok"]
    if not any(_has_random_inputs(row) and row["outputs"] != "unchecked" for row in measured):
        return notes
    advice = ""
    if any(row.get("lossy") for row in measured):
        advice = ", so no lossy row is recommended. Give real ones with --inputs FILE"
    return [*notes, f"Accuracy was judged on random inputs{advice}."]
