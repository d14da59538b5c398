"""The report of a load test: a table for each input and output length, with the heaviest load first."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from abreast.commands.load import sentences as load_sentences
from abreast.commands.load.charts import load_charts, point_views, slo_limits
from abreast.commands.load.details import Capacity
from abreast.commands.load.labels import blocks, concurrency_and_rate, lengths_label, load_label, point_label
from abreast.commands.load.points import failed_requests
from abreast.reporting import cases, sentences
from abreast.reporting.layout import Group, Report, base_report, tables_by_group, with_scores
from abreast.reporting.tables import (
    FEW_SAMPLES_MARK,
    SHARE,
    Cell,
    Column,
    Line,
    Table,
    change,
    statistic,
    with_full_digits,
)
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
        return {"s": "ms", "unit": "%"}.get(unit, unit)  # The plain numbers of a load test are shares.

    def cell(self, row: Row) -> Cell:
        metric = row["metrics"].get(self.metric)
        if metric and self.unit == "%":
            percent = 100 * metric_value(row, self.metric)
            return Cell(f"{percent:.0f}", percent)
        return statistic(metric, self.statistic, self.unit)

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
    _MetricColumn("cost_per_million_output_tokens", short_label="Cost per Million Output"),
    _MetricColumn("cost_per_million_tokens", rank=4, short_label="Cost per Million Total"),
    _MetricColumn("server.running", rank=4, short_label="Running"),
    _MetricColumn("server.waiting", rank=3, short_label="Waiting"),
    _MetricColumn("server.kv_cache_usage", rank=4, short_label="KV Cache"),
    _MetricColumn("server.preemptions", rank=7, short_label="Preempted"),
    _MetricColumn("server.prefix_hit_rate", rank=8, short_label="Prefix Hits"),
    _MetricColumn("server.speculative_acceptance", rank=8, short_label="Drafts Accepted"),
    _MetricColumn("request_throughput", rank=6, short_label="Requests"),
    _MetricColumn("achieved_concurrency", rank=9),
    _MetricColumn("input_tokens", rank=9, short_label="Actual Input"),
    _MetricColumn("output_tokens", rank=9, short_label="Actual Output"),
    _MetricColumn("completed", rank=9, short_label="Completed"),
    _MetricColumn("failed", short_label="Failed"),
)


def load_report(run: RunRecord, capacities: list[Capacity], is_gate: bool) -> Report:
    groups = list(_comparison_groups(run, is_gate))
    report = base_report(run, "Load test", cases.PAIR_COLUMNS, groups)
    if len(run.sides) > 1 and not run.side_by_side:
        report.caveats.append("The servers ran one after another, not side by side.")
    notes = [*load_sentences.notes(run, capacities), *report.notes]
    if any("p99" in metric.get("thin", ()) for row in run.rows for metric in row["metrics"].values()):
        notes.append(
            f"{FEW_SAMPLES_MARK} marks a p99 of fewer than 100 requests, which is little more than their maximum."
        )
    tables = [*_point_tables(run, capacities), *tables_by_group(cases.PAIR_COLUMNS, groups, "metric")] or report.tables
    report = report._replace(
        title=_title(run) or report.title,
        environment=_environment(run) or report.environment,
        closing=load_sentences.closing(run, capacities),
        notes=notes,
        tables=tables,
        full_tables=tables,
        charts=partial(load_charts, capacities),
        views=partial(point_views, run),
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
    specs = _columns(run)
    capacity_points = {(capacity["variant"], capacity["id"]) for capacity in capacities}
    lines = [
        _point_line(row, specs, spells_out_load, has_repeats, (row["variant"], row["id"]) in capacity_points)._replace(
            view=point_label(title, row)
        )
        for title, rows in by_title.items()
        for row in rows
    ]
    columns = [*(spec.column() for spec in specs), Column("run", is_text=True)]
    table = Table(columns, lines, "", heading).without_empty_columns()
    return table.split({title: len(rows) for title, rows in by_title.items()})


def _columns(run: RunRecord) -> list[_MetricColumn]:
    """Return the metrics' columns. What the SLO limits always stays, as does a median that stands in for a mean."""
    with_means = {name for row in run.rows for name, metric in row["metrics"].items() if "mean" in metric}
    needed_medians = {"ttft", "tpot"} - with_means
    if not any("ttft" in row["metrics"] for row in run.rows):
        needed_medians.add("e2e")
    needed: list[tuple[str, str | None]] = [(limit.metric, limit.statistic) for limit in slo_limits(run)]
    needed += [(name, "median") for name in sorted(needed_medians)]
    needed.append((load_sentences.throughput_name(run.rows), None))
    usual = {(spec.metric, spec.statistic): spec for spec in _COLUMNS}
    columns = {key: _MetricColumn(*key) for key in needed if key not in usual} | usual
    if (("request_throughput", None)) in needed:  # Its zeros would say nothing.
        del columns["output_throughput", None]
    return [spec._replace(rank=0) if key in needed else spec for key, spec in columns.items()]


def _point_line(
    row: Row, specs: list[_MetricColumn], spells_out_load: bool, shows_source: bool, is_capacity: bool
) -> Line:
    cells = [spec.cell(row) for spec in specs]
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
    if row.get("lossy"):  # Its replies are a result, which the headline gives.
        row = {**row, "outputs": "unchecked"}
    return cases.with_row_status(line, row, row["notes"])


def _comparison_groups(run: RunRecord, is_gate: bool) -> Iterator[Group]:
    """Yield a group for each point at which a server was compared with the first, with a line for each verdict."""
    for base, *others in run.comparisons():
        for row in others:
            name = f"{lengths_label(row)}, {load_label(row)}"
            if len(others) > 1 or not run.side_by_side:
                name += f", {row['variant']}"
            judged = [key for key, metric in row["metrics"].items() if metric["verdict"] and key in base["metrics"]]
            if judged:
                lines = [*(_change_line(key, base, row, is_gate) for key in judged), *_agreement_lines(row)]
                yield Group(name, [base, row], with_full_digits([line._replace(parent=name) for line in lines]))


def _change_line(name: str, base: Row, row: Row, is_gate: bool) -> Line:
    metric = row["metrics"][name]
    cells = [statistic(base["metrics"][name]), statistic(metric), change(metric["ratio"], metric["interval"])]
    return Line(spec_of(name).label, cells, *cases.metric_verdict_words(name, metric, is_gate))


def _agreement_lines(row: Row) -> Iterator[Line]:
    if "reply_agreement" not in row["metrics"]:
        return
    share = metric_value(row, "reply_agreement")
    line = Line(spec_of("reply_agreement").label, [Cell(), Cell(f"{share:.0%}", share, SHARE), Cell()])
    if load_sentences.is_wrong(row):
        yield line._replace(verdict="WRONG", tone="bad")
    elif row["outputs"] == "match":
        yield line._replace(verdict="match")
    else:
        yield line._replace(verdict="lossy" if row["outputs"] == "differ" else "unchecked", tone="unsure")
