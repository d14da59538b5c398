"""The report of a load test: a table for each input and output length, with the heaviest load first."""

from collections.abc import Iterator
from typing import NamedTuple

from abreast.commands.load.charts import load_charts
from abreast.commands.load.details import Capacity
from abreast.commands.load.labels import blocks, concurrency_and_rate, lengths_label, load_label
from abreast.commands.load.points import failed_requests, has_too_few_requests, is_in_block, server_labels
from abreast.reporting import cases, sentences
from abreast.reporting.layout import Group, Report, base_report, tables_by_group, with_scores
from abreast.reporting.numbers import count
from abreast.reporting.tables import FEW_SAMPLES_MARK, Cell, Column, Line, Table, change, statistic
from abreast.results.metrics import spec_of
from abreast.results.row import Row, metric_value
from abreast.results.run import RunRecord


class _MetricColumn(NamedTuple):
    metric: str
    statistic: str | None = None
    rank: int = 0  # Where room is short, the highest rank is dropped first, and 0 never.
    short_label: str | None = None  # in place of the label in the table of metrics

    @property
    def unit(self) -> str:
        unit = spec_of(self.metric).unit
        return "ms" if unit == "s" else unit

    def column(self) -> Column:
        words = [self.statistic or "", *spec_of(self.metric).label.split()]
        heading = self.short_label or " ".join(word[0].upper() + word[1:] for word in words if word)
        return Column(heading, "" if self.unit == "requests" else self.unit, self.rank)


_COLUMNS = (
    _MetricColumn("ttft", "mean"),
    _MetricColumn("tpot", "mean"),
    _MetricColumn("total_throughput", rank=1),
    _MetricColumn("output_throughput"),
    _MetricColumn("ttft", "median", rank=5),
    _MetricColumn("ttft", "p99", rank=2),
    _MetricColumn("tpot", "median", rank=5),
    _MetricColumn("tpot", "p99", rank=2),
    _MetricColumn("first_answer", "mean", rank=3, short_label="Mean First Answer"),
    _MetricColumn("itl", "p99", rank=7),
    _MetricColumn("e2e", "median", rank=8),
    _MetricColumn("e2e", "p99", rank=8),
    _MetricColumn("user_throughput", rank=4, short_label="Per User"),
    _MetricColumn("gpu_throughput", rank=3, short_label="Total per GPU"),
    _MetricColumn("goodput", rank=1),
    _MetricColumn("request_throughput", rank=6, short_label="Requests"),
    _MetricColumn("achieved_concurrency", rank=9),
    _MetricColumn("input_tokens", rank=9, short_label="Actual Input"),
    _MetricColumn("output_tokens", rank=9, short_label="Actual Output"),
    _MetricColumn("completed", rank=9, short_label="Completed"),
    _MetricColumn("failed", short_label="Failed"),
)


def load_report(run: RunRecord, capacities: list[Capacity], is_gate: bool) -> Report:
    groups = list(_comparison_groups(run))
    report = base_report(run, "Load test", cases.PAIR_COLUMNS, groups)
    if len(run.sides) > 1 and not run.side_by_side:
        report.caveats.append("The servers ran one after another, not side by side.")
    notes = list(report.notes)
    if any("p99" in metric.get("thin", ()) for row in run.rows for metric in row["metrics"].values()):
        notes.append(
            f"{FEW_SAMPLES_MARK} marks a p99 of fewer than 100 requests, which is little more than their maximum."
        )
    tables = [*_point_tables(run, capacities), *tables_by_group(cases.PAIR_COLUMNS, groups, "metric")] or report.tables
    report = report._replace(
        title=_title(run) or report.title,
        environment=_environment(run) or report.environment,
        closing=_closing(run, capacities),
        notes=notes,
        tables=tables,
        full_tables=tables,
        charts=load_charts,
    )
    return with_scores(report)


def _title(run: RunRecord) -> str | None:
    if run.side_by_side:
        title = " → ".join(side["label"] for side in run.sides)
    else:
        title = ", ".join(dict.fromkeys(side["model"] for side in run.sides if "model" in side))
    return title or run.metadata.get("model")


def _environment(run: RunRecord) -> str:
    if not run.sides or "url" not in run.sides[0]:
        return ""
    parts = [
        sentences.join_side_values([str(side.get(fact, "")) for side in run.sides]) for fact in ("software", "endpoint")
    ]
    if len(run.sides) == 1:
        parts.append(run.sides[0]["url"])
    parts += [f"{name}: {value}" for name, value in run.metadata.items()]
    return ", ".join(filter(None, parts))


def _closing(run: RunRecord, capacities: list[Capacity]) -> str:
    counts = sentences.counts(run)
    searches = [_capacity_sentence(run, capacity) for capacity in capacities]
    searches += _unfinished_search_sentences(run, capacities)
    lead = " ".join(searches) or _throughput_sentence(run.rows)
    closing = sentences.closing(run, lead, [(counts["failed"], "failed point")])
    if counts["slo"] and not searches:
        closing += f" {count(counts['slo'], 'point misses', 'points miss')} the SLO."
    return closing.strip()


def _belongs_to(row: Row, capacity: Capacity) -> bool:
    return row["variant"] == capacity["variant"] and is_in_block(row["id"], capacity["block"])


def _block_label(run: RunRecord, row: Row) -> str:
    return f"{lengths_label(row)} on {row['variant']}" if len(run.sides) > 1 else lengths_label(row)


def _output_throughput(row: Row) -> str:
    metric = row["metrics"]["output_throughput"]
    return statistic(metric, None, metric["unit"]).text


def _unfinished_search_sentences(run: RunRecord, capacities: list[Capacity]) -> Iterator[str]:
    """Say what is known from each search for a capacity that was cut short."""
    for rows in blocks(run).values():
        if not rows[0].get("is_probe") or any(_belongs_to(rows[0], capacity) for capacity in capacities):
            continue
        yield f"The capacity with {_block_label(run, rows[0])} is not known yet."
        met = [row for row in rows if row["status"] == "ok" and not row["slo_misses"]]
        missed = [row for row in rows if row not in met and not row.get("client_bound")]
        bounds = []
        if met:
            bounds.append(f"met at {load_label(met[0])}")
        if missed:
            bounds.append(f"missed at {load_label(missed[-1])}")
        if bounds:
            yield f"The SLO was {' and '.join(bounds)}."


def _capacity_sentence(run: RunRecord, capacity: Capacity) -> str:
    rows = [row for row in run.rows if _belongs_to(row, capacity)]
    block = _block_label(run, rows[0])
    best = next((row for row in rows if row["id"] == capacity["id"]), None)
    if not best:
        return f"No load meets the SLO with {block}."
    load = load_label(best) if capacity["is_limit"] else f"at least {load_label(best)}"
    return f"The capacity with {block} is {load}, which gives {_output_throughput(best)} output tokens/s."


def _throughput_sentence(rows: list[Row]) -> str:
    """Name the point with the highest output throughput, among those without failures or misses of the SLO."""
    failed = round(sum(map(failed_requests, rows)))
    failures = f" {count(failed, 'request')} failed." if failed else ""
    clean = [
        row
        for row in rows
        if "output_throughput" in row["metrics"] and not failed_requests(row) and not row.get("slo_misses")
    ]
    if not clean:
        return failures
    best = max(clean, key=lambda row: (not has_too_few_requests(row), metric_value(row, "output_throughput")))
    point = f"{load_label(best)} with {lengths_label(best)}"
    if has_too_few_requests(best):
        point = f"less than {point}"
    if server := server_labels(rows)[rows.index(best)]:
        point += f" ({server})"
    if len(rows) == 1:
        lead = "Output:"
    elif any(row.get("slo_misses") for row in rows):
        lead = "The highest output throughput within the SLO is"
    elif failed:
        lead = "The highest output throughput without failures is"
    else:
        lead = "The highest output throughput is"
    return f"{lead} {_output_throughput(best)} tokens/s, at {point}.{failures}"


def _point_tables(run: RunRecord, capacities: list[Capacity]) -> list[Table]:
    """Return a table for each block. They all have the same columns, so that they line up."""
    by_title = blocks(run)
    has_repeats = any(len(set(map(concurrency_and_rate, rows))) < len(rows) for rows in by_title.values())
    has_concurrency = any(row["params"].get("concurrency") for row in run.rows)
    has_rate = any(row["params"].get("rate") for row in run.rows)
    spells_out_load = has_concurrency and has_rate
    if spells_out_load:
        heading = "Load"
    elif has_rate:
        heading = "Rate (req/s)"
    else:
        heading = "Concurrency"
    capacity_points = {(capacity["variant"], capacity["id"]) for capacity in capacities}
    lines = [
        _point_line(row, spells_out_load, has_repeats, (row["variant"], row["id"]) in capacity_points)
        for rows in by_title.values()
        for row in rows
    ]
    table = Table([*_columns(run), Column("run", is_text=True)], lines, "", heading).without_empty_columns()
    return table.split({title: len(rows) for title, rows in by_title.items()})


def _columns(run: RunRecord) -> list[Column]:
    """Return the metrics' columns. A median is always shown where it stands in for a missing mean TTFT or TPOT."""
    with_means = {name for row in run.rows for name, metric in row["metrics"].items() if "mean" in metric}
    needed_medians = {"ttft", "tpot"} - with_means
    if not any("ttft" in row["metrics"] for row in run.rows):
        needed_medians.add("e2e")
    columns = []
    for spec in _COLUMNS:
        is_needed = spec.statistic == "median" and spec.metric in needed_medians
        columns.append(spec.column()._replace(rank=0) if is_needed else spec.column())
    return columns


def _point_line(row: Row, spells_out_load: bool, shows_source: bool, is_capacity: bool) -> Line:
    cells = [statistic(row["metrics"].get(spec.metric), spec.statistic, spec.unit) for spec in _COLUMNS]
    cells.append(Cell(row.get("source", "") if shows_source else ""))
    if spells_out_load:
        line = Line(load_label(row), cells)
    else:
        level = max(concurrency_and_rate(row))
        line = Line(f"{level:g}", cells, number=level)
    if is_capacity:
        line = line._replace(verdict="capacity", tone="good")
    elif failed_requests(row) or row.get("slo_misses"):
        word = "failures" if failed_requests(row) else "missed"
        # A search for capacity is meant to go too far, so that is no fault.
        line = line._replace(verdict=word) if row.get("is_probe") else line._replace(verdict=word.upper(), tone="bad")
    elif row.get("client_bound"):
        line = line._replace(verdict="client", tone="unsure")
    return cases.with_row_status(line, row, row["notes"])


def _comparison_groups(run: RunRecord) -> Iterator[Group]:
    """Yield a group for each point at which servers took turns, with a line for each judged metric."""
    if not run.side_by_side:
        return
    for base, *others in run.comparisons():
        for row in others:
            name = f"{lengths_label(row)}, {load_label(row)}"
            if len(others) > 1:
                name += f", {row['variant']}"
            lines = [_change_line(key, base, row, name) for key, metric in row["metrics"].items() if metric["verdict"]]
            if lines:
                yield Group(name, [base, row], lines)


def _change_line(name: str, base: Row, row: Row, group_name: str) -> Line:
    metric = row["metrics"][name]
    cells = [statistic(base["metrics"][name]), statistic(metric), change(metric["ratio"], metric["interval"])]
    return Line(spec_of(name).label, cells, *cases.metric_verdict_words(name, metric, False), parent=group_name)
