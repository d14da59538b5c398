"""The tables of `abreast model`: one for each model and batch size, with speed and accuracy side by side."""

from collections.abc import Iterator, Sequence
from functools import partial

from abreast.commands.model import standing
from abreast.commands.model.charts import model_charts
from abreast.reporting import cases, numbers, sentences
from abreast.reporting.layout import Report, base_report, group_rows, tables_by_group, with_scores
from abreast.reporting.tables import SHARE, Cell, Column, Line, change, statistic
from abreast.results.metrics import METRICS
from abreast.results.row import Metric, Row, metric_value
from abreast.results.run import RunRecord

_COLUMNS = (
    Column("mean"),
    Column("median", rank=9),
    Column("p99", rank=4),
    Column("items", rank=3),
    Column("error", rank=2),
    Column("max error", rank=4),
    Column("top-1"),
    Column("KL", rank=1),
    Column("cosine"),
    Column("neighbors", rank=1),
    Column("accuracy"),
    Column("build", rank=5),
    Column("first call", rank=7),
    Column("memory", rank=5),
    Column("device memory", rank=5),
    Column("ran on", rank=6, is_text=True),
    Column("change"),
)
_INPUT_KINDS = {"random": "random inputs", "real": "real inputs", "example": "the model's example"}
_SCIENTIFIC_BELOW = 1e-3  # A smaller error is written as 3e-5, to keep its column narrow.
_SMALL_SPEEDUP = 1.5  # A smaller one gets three digits, so that 1.04 does not read as 1.0.
_MAX_UNSUPPORTED_NAMES = 12  # This is enough to name every built-in backend.


def report(run: RunRecord) -> Report:
    user_metrics = list(dict.fromkeys(name for row in run.rows for name in row["metrics"] if name not in METRICS))
    columns = (*_COLUMNS[:-1], *map(Column, user_metrics), _COLUMNS[-1])
    groups = group_rows(run, partial(_lines, user_metrics))
    counts = sentences.counts(run)
    winners = " ".join(filter(None, (_winner_sentence(group.rows) for group in groups)))
    model_report = base_report(run, "Backends and precisions", columns, groups)._replace(
        title=sentences.names_or_count(dict.fromkeys(row.get("group", "") for row in run.rows), "model"),
        environment=sentences.environment(run, every_version=True),
        closing=sentences.closing(run, winners, [(counts["outputs"], "wrong output"), (counts["failed"], "failure")]),
        tables=tables_by_group(columns, groups, "variant", hidden="unsupported"),
        full_tables=tables_by_group(columns, groups, "variant"),
        notes=_notes(run),
        charts=model_charts,
    )
    return with_scores(model_report, needs_groups=True)


def _lines(user_metrics: Sequence[str], name: str, source: str, rows: Sequence[Row]) -> list[Line]:
    """Return the lines of one comparison: the fastest first, then the failed rows, then the unsupported ones."""
    ordered = sorted(
        rows, key=lambda row: (row["status"] != "ok", row["status"] == "unsupported", metric_value(row, "time"))
    )
    heading = f"{name} ({source})" if source else name
    return [_line(row, user_metrics, is_alone=len(rows) == 1)._replace(parent=heading) for row in ordered]


def _line(row: Row, user_metrics: Sequence[str], is_alone: bool) -> Line:
    time = row["metrics"].get("time")
    verdict, tone = cases.metric_verdict_words("time", time, False)
    if row["baseline"] and time and not is_alone:
        verdict = "baseline"
    line = cases.with_row_status(Line(row["variant"], _cells(row, user_metrics), verdict, tone), row, row["notes"])
    if row["outputs"] != "differ" or row["status"] != "ok":
        return line
    if row.get("lossy"):
        return line._replace(verdict="too lossy", tone="unsure")
    return line._replace(verdict="WRONG")


def _cells(row: Row, user_metrics: Sequence[str]) -> list[Cell]:
    """Return the row's cell for each of `_COLUMNS`, with the user's own metrics before the last."""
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
        _error_cell(metrics.get("kl_divergence")),
        _figure_cell(metrics.get("cosine_similarity")),
        _agreement_cell(metrics.get("neighbor_agreement")),
        _agreement_cell(metrics.get("accuracy")),
        statistic(metrics["build_time"]) if metric_value(row, "build_time") else Cell(),
        statistic(metrics.get("first_call_time")),
        statistic(metrics.get("peak_memory")),
        statistic(metrics.get("device_memory")),
        _runtime_cell(row),
        *(_figure_cell(metrics.get(name)) for name in user_metrics),
        change(time["ratio"], time["interval"]) if time else Cell(),
    ]


def _error_cell(metric: Metric | None) -> Cell:
    if metric is None:
        return Cell("", None, digits=2)
    error = metric["value"]
    if 0 < error < _SCIENTIFIC_BELOW:
        return Cell(f"{error:.0e}".replace("e-0", "e-"), error, digits=2)
    return Cell(f"{error:.2g}", error, digits=2)


def _figure_cell(metric: Metric | None) -> Cell:
    return Cell(f"{metric['value']:.4g}", metric["value"], digits=4) if metric else Cell()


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


def _winner_sentence(rows: Sequence[Row]) -> str:
    """Return the sentence that names the fastest right row of a comparison, and the rows that tie with it."""
    if not any("time" in row["metrics"] for row in rows):
        return ""
    name = rows[0]["case"]
    winner = standing.winner(rows)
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
    return [
        *run.notes,
        *sentences.by_reason("Unsupported:", unsupported, _MAX_UNSUPPORTED_NAMES),
        *sentences.by_reason("Unchecked:", unchecked),
        *_evidence_notes(run),
    ]


def _evidence_notes(run: RunRecord) -> Iterator[str]:
    """Yield what each case's accuracy was judged on, and by which limits."""
    judged: dict[str, list[Row]] = {}
    for row in run.rows:
        if row["status"] == "ok" and row["outputs"] != "unchecked" and "inputs" in row.get("runtime", {}):
            judged.setdefault(row["case"], []).append(row)
    for case, rows in judged.items():
        text = f"Accuracy was judged on {_describe_inputs(rows[0])}"
        lossy = [row for row in rows if row.get("lossy")]
        if lossy and not standing.has_telling_inputs(rows[0]):
            text += ", so no lossy row is recommended. Give real ones with --inputs FILE"
        elif limits := dict.fromkeys(limit for row in lossy for limit in row["runtime"].get("limits", ())):
            text += f". Lossy rows are held to {', '.join(limits)}"
        yield f"{case}: {text}." if len(judged) > 1 else f"{text}."


def _describe_inputs(row: Row) -> str:
    runtime = row["runtime"]
    text = _INPUT_KINDS[runtime["inputs"]]
    if "samples" not in runtime:  # An older run does not have these.
        return text
    amount = numbers.count(runtime["samples"], "sample")
    if runtime["inputs"] != "random" and runtime["available_samples"] > runtime["samples"]:
        amount = f"the first {amount} of {runtime['available_samples']:,}, which --max-samples raises"
    agreement = row["metrics"].get("top1_agreement")
    if agreement and agreement["calls"] > runtime["samples"]:
        amount += f"; {agreement['calls']:,} positions"
    return f"{text} ({amount}), in batches of {runtime['input_shapes']}"
