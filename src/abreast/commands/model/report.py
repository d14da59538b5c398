"""The tables of `abreast model`: one for each model and batch size, with speed and accuracy side by side."""

from collections.abc import Sequence

from abreast.reporting import cases, numbers, sentences
from abreast.reporting.charts import suite_charts
from abreast.reporting.layout import Report, base_report, by_group, grouped, with_scores
from abreast.reporting.tables import SHARE, Cell, Column, Line, change, statistic
from abreast.results.row import Row, figure
from abreast.results.run import RunRecord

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


def report(run: RunRecord) -> Report:
    groups, found = grouped(run, _lines), sentences.counts(run)
    winners = " ".join(filter(None, (_winner(group.rows[0]["case"], group.rows) for group in groups)))
    said = base_report(run, "Backends and precisions", _COLUMNS, groups)._replace(
        title=sentences.named(dict.fromkeys(row.get("group", "") for row in run.rows), "model"),
        environment=sentences.environment(run, every_version=True),
        closing=sentences.closing(run, winners, [(found["outputs"], "wrong output"), (found["failed"], "failure")]),
        tables=by_group(_COLUMNS, groups, "variant", hidden="unsupported"),
        whole=by_group(_COLUMNS, groups, "variant"),
        notes=_notes(run),
        charts=suite_charts,
    )
    return with_scores(said, needs_groups=True)


def _lines(name: str, source: str, rows: Sequence[Row]) -> list[Line]:
    """The fastest first."""
    ordered = sorted(rows, key=lambda row: (row["status"] != "ok", row["status"] == "unsupported", _mean(row)))
    return [_line(row, len(rows) > 1)._replace(parent=f"{name} ({source})" if source else name) for row in ordered]


def _mean(row: Row) -> float:
    return figure(row["metrics"]["time"]) or 0 if "time" in row["metrics"] else 0


def _line(row: Row, has_others: bool) -> Line:
    metrics, runtime = row["metrics"], row.get("runtime", {})
    time = metrics.get("time")

    def error(name: str) -> Cell:
        value = metrics[name]["value"] if name in metrics else None
        text = "" if value is None else f"{value:.0e}".replace("e-0", "e-") if 0 < value < 1e-3 else f"{value:.2g}"
        return Cell(text, value, digits=2)

    top = metrics["top1_agreement"]["value"] if "top1_agreement" in metrics else None
    threads = runtime.get("threads") and numbers.count(runtime["threads"], "thread")
    where = [
        runtime.get("device"),
        runtime.get("provider"),
        runtime.get("autocast") or runtime.get("precision"),
        threads,
    ]
    cells = [
        *(statistic(time, key) for key in (None, "median", "p99")),
        statistic(metrics.get("items_per_s")),
        error("relative_error"),
        error("max_error"),
        Cell() if top is None else Cell(f"{top:.0%}" if top in (0, 1) else f"{top:.1%}", top, SHARE),
        statistic(metrics["build_time"]) if metrics.get("build_time", {}).get("value") else Cell(),  # type: ignore[call-overload]
        *(statistic(metrics.get(key)) for key in ("first_call_time", "peak_memory", "device_memory")),
        Cell(", ".join(map(str, filter(None, where)))),
        change(time["ratio"], time["interval"]) if time else Cell(),
    ]
    verdict, tone = cases.judgement("time", time, False)
    line = Line(row["variant"], cells, "baseline" if row["baseline"] and time and has_others else verdict, tone)
    line = cases.amend(line, row, row["notes"])
    if row["outputs"] == "differ" and row["status"] == "ok":
        return line._replace(verdict="too lossy", tone="unsure") if row.get("lossy") else line._replace(verdict="WRONG")
    return line


def _is_eligible(row: Row) -> bool:
    has_evidence = not row.get("lossy") or row.get("runtime", {}).get("inputs") == "real"
    return row["status"] == "ok" and row["outputs"] == "match" and "time" in row["metrics"] and has_evidence


def _winner(name: str, rows: Sequence[Row]) -> str:
    """Another is named beside it if their intervals overlap."""
    if not any("time" in row["metrics"] for row in rows):
        return ""
    if not (right := sorted(filter(_is_eligible, rows), key=_mean)):
        return f"{name}: no row is known to be right."
    best, baseline = right[0], next(row for row in rows if row["baseline"])

    def ends(row: Row) -> Sequence[float]:
        return row["metrics"]["time"]["interval"] or ((1, 1) if row["baseline"] else (0, float("inf")))

    time = best["metrics"]["time"]
    text = f"{name}: {best['variant']} is the fastest whose outputs match, at {statistic(time).text}"
    if time["verdict"] == "better" and time["ratio"]:
        times = numbers.significant(1 / time["ratio"], 2 + (time["ratio"] > 0.67))
        text += f", {times} times as fast as {baseline['variant']}"
    close = [row["variant"] for row in right[1:] if ends(row)[0] <= ends(best)[1]]
    return f"{text}{'; it cannot be told from ' if close else ''}{' or '.join(close)}."


def _notes(run: RunRecord) -> list[str]:
    ran = [row for row in run.rows if row["status"] == "ok"]
    refused = [(row["variant"], row["reason"]) for row in run.rows if row["status"] == "unsupported"]
    unjudged = [(row["case"], row["outputs_reason"]) for row in run.rows if row["outputs"] == "unchecked"]
    found = run.notes + sentences.by_reason("Unsupported:", refused, 12) + sentences.by_reason("Unchecked:", unjudged)
    if any(row.get("runtime", {}).get("inputs") == "random" and row["outputs"] != "unchecked" for row in ran):
        advice = ", so no lossy row is recommended. Give real ones with --inputs FILE" * any(
            row.get("lossy") for row in ran
        )
        found.append(f"Accuracy was judged on random inputs{advice}.")
    return found
