"""The lines of a table of cases: one for a base and its head, or one for each variant."""

from collections.abc import Iterator

from abreast.common.notes import UNCODED, Note
from abreast.reporting import numbers
from abreast.reporting.tables import SHARE, TONES, Cell, Column, Line, Tone, change, statistic
from abreast.results.metrics import MEMORY_FLOOR, MEMORY_METRICS, Direction, Rule, change_words, judged_metrics, spec_of
from abreast.results.row import NO_VARIANT, Metric, Row, main_metric, metric_value, notes_of
from abreast.results.run import RunRecord
from abreast.results.statistics import Verdict

PAIR_COLUMNS = (Column("base"), Column("head"), Column("change"))
_FAILED = ("failed", "timeout")
_FAILURE_WORDS = {"failed": "FAILED", "timeout": "TIMED OUT"}


def _metric_column(name: str, rank: int, unit_in_heading: bool = False) -> tuple[str, Column]:
    spec = spec_of(name)
    return name, Column(spec.short_label or spec.label, spec.unit if unit_in_heading else "", rank)


_EXTRA_COLUMNS = dict(
    [
        _metric_column("peak_memory", rank=3),
        _metric_column("device_memory", rank=3),
        _metric_column("cpu_time", rank=6),
        _metric_column("build_time", rank=5),
        _metric_column("items_per_s", rank=2),
        _metric_column("gflop_per_s", rank=1, unit_in_heading=True),
        _metric_column("gb_per_s", rank=2, unit_in_heading=True),
        _metric_column("share_of_bound", rank=1, unit_in_heading=True),
    ]
)
"""The metrics that get a column of their own in a table of variants."""


def figure_cell(metrics: dict[str, Metric], name: str, in_unit: str = "") -> Cell:
    """Return the cell for one metric. A peak of memory that is too small to measure is shown as a bound."""
    cell = statistic(metrics.get(name), None, in_unit)
    if name == "peak_memory" and cell.value is not None and cell.value < MEMORY_FLOOR:
        return Cell(f"<{numbers.quantity(MEMORY_FLOOR, 'B', digits=1)}")
    return cell


def metric_verdict_words(name: str, metric: Metric | None, faults: bool) -> tuple[str, Tone]:
    """Return the word and the tone for a metric's verdict. `faults` says whether being worse is a finding."""
    return verdict_words(name, metric["better"], metric["verdict"], faults) if metric else ("", "plain")


def verdict_words(name: str, direction: Direction, verdict: Verdict | None, faults: bool) -> tuple[str, Tone]:
    worse, better = change_words(name, direction)
    if verdict == "worse":
        return worse, "bad" if faults else "plain"
    if verdict == "better":
        return better, "good"
    return verdict or "", "unsure" if verdict == "inconclusive" else "plain"


def with_row_status(line: Line, row: Row, details: list[str]) -> Line:
    """Return the line with these details, and with what matters more than the row's timing.

    A failure, a wrong output or an acceptance replaces the line's verdict.
    """
    is_ok = row["status"] == "ok"
    is_wrong = row["outputs"] == "differ"
    if row["status"] in _FAILURE_WORDS:
        line = line._replace(verdict=_FAILURE_WORDS[row["status"]], tone="bad")
    elif not is_ok:
        line = line._replace(verdict=row["status"], tone="unsure")
    elif is_wrong:
        line = line._replace(verdict="OUTPUT DIFFERS", tone="bad")

    if not is_ok:
        details = [row["reason"] or "", *details]
    if is_wrong:
        details = [row["outputs_reason"] or "", *details]
    if row["accepted"] and is_ok and (row["verdict"] == "worse" or is_wrong):
        line = line._replace(verdict=f"{line.verdict.lower()}, accepted", tone="unsure")
        details = [*details, f"Accepted: {row['accepted']}"]
    return line._replace(details=list(dict.fromkeys(filter(None, details))))


def _note_text(row: Row, note: Note) -> str:
    """Return a note's text. The note about two modes also gets their times."""
    modes = row["metrics"]["time"].get("modes") if "time" in row["metrics"] else None
    if note.code != "two-modes" or not modes:
        return note.text
    times = " and ".join(numbers.quantity(mode, "s") for mode in modes)
    return f"{note.text.removesuffix('.')} ({times})."


def _note_texts(row: Row) -> list[str]:
    return [_note_text(row, note) for note in notes_of(row)]


def _notes_of_base_only(base: Row, head: Row) -> list[str]:
    """Return the base's notes of the kinds that the head does not have too."""
    head_codes = {note.code for note in notes_of(head)} - {UNCODED}
    return [
        f"Base: {_note_text(base, note)}"
        for note in notes_of(base)
        if note.code not in head_codes and note.text not in head["notes"]
    ]


def _explanation(row: Row) -> list[str]:
    """Return the sentences that name what `--explain` found to have grown."""
    if "explanation" not in row:
        return []
    by_kind: dict[str, list[str]] = {}
    for growth in row["explanation"]:
        before = f"from {numbers.quantity(growth['base'], 's', 2)}" if growth["base"] else "new"
        added = numbers.quantity(growth["more"], "s", 2)
        by_kind.setdefault(growth["kind"], []).append(f"{growth['name']} +{added}, {before}")
    lines = [f"{kind.title()}s that grew: {'; '.join(parts)}." for kind, parts in by_kind.items()]
    return lines or ["No function or operator stands out in its profile."]


def pair_lines(run: RunRecord, name: str, base: Row, head: Row) -> Iterator[Line]:
    """Yield the line of a case's main metric, and then one for each other metric that is worth showing."""
    main = main_metric(head if head["metrics"] else base)
    yield _with_status(run, _metric_line(name, main, base, head), base, head)
    for other in head["metrics"]:
        if other != main and _is_worth_a_line(other, base, head):
            line = _metric_line(f"  {spec_of(other).label}", other, base, head)._replace(parent=name)
            yield line._replace(tone="unsure") if head["accepted"] and line.tone == "bad" else line


def _metric_line(label: str, name: str, base: Row, head: Row) -> Line:
    metric = head["metrics"].get(name)
    cells = [figure_cell(row["metrics"], name) for row in (base, head)]
    cells.append(change(metric["ratio"], metric["interval"]) if metric else Cell())
    return Line(label, cells, *metric_verdict_words(name, metric, True))


def _with_status(run: RunRecord, line: Line, base: Row, head: Row) -> Line:
    """Return a case's main line with the failures, wrong outputs and notes of both sides."""
    details = _note_texts(head) + _notes_of_base_only(base, head) + _explanation(head)
    if base["status"] != "ok" and (base["status"], base["reason"]) != (head["status"], head["reason"]):
        if base.get("is_new"):
            line = line._replace(verdict="new", tone="unsure")
        elif base["status"] in _FAILED and run.is_test and run.side_by_side:
            line = line._replace(verdict="BASE FAILED", tone="bad")
        else:
            line = line._replace(verdict="head only", tone="unsure")
        prefix = "" if base.get("is_new") else "Base: "
        details.insert(0, f"{prefix}{base['reason']}")
    if base["outputs"] == "differ":
        details.append(f"Base: {base['outputs_reason']}")
    line = with_row_status(line, head, details)
    if run.is_measured_apart and base["status"] in _FAILED and head["status"] in _FAILED:
        return line._replace(verdict="failed in both", tone="unsure")
    return line


def _is_worth_a_line(name: str, base: Row, head: Row) -> bool:
    """Return whether a metric other than the main one gets a line under its case."""
    metric = head["metrics"][name]
    if metric["verdict"] in ("worse", "better"):
        return True
    if name == "failed":
        return metric_value(base, name) + metric_value(head, name) > 0
    if name in MEMORY_METRICS and metric["verdict"] == "inconclusive" and metric["interval"]:
        # Memory that has probably grown is shown, although there are too few pairs for a verdict.
        growth = metric_value(head, name) - metric_value(base, name)
        return metric["interval"][0] > 1 + head["threshold"] and growth > spec_of(name).floor
    return spec_of(name).rule is Rule.PRIMARY and name in judged_metrics(head["metrics"])


def row_columns(run: RunRecord) -> list[Column]:
    """Return the columns of a table of variants. The main one is headed `mean` only if all its times are means."""
    mains = [metric for row in run.rows if (metric := row["metrics"].get(main_metric(row)))]
    heading = "mean" if all("mean" in metric for metric in mains if metric["unit"] == "s") else "result"
    statistics = [Column("±"), Column("median", rank=7), Column("stdev", rank=4), Column("p99", rank=4)]
    return [Column("run", is_text=True), Column(heading), *statistics, *_EXTRA_COLUMNS.values(), Column("change")]


def row_line(run: RunRecord, name: str, row: Row, source: str, stand_in: str | None) -> Line:
    """Return one variant's line. `stand_in` is the variant that became the baseline when the first did not run."""
    metrics = row["metrics"]
    main_name = main_metric(row)
    main = metrics.get(main_name)
    time = metrics.get("time")
    margin = numbers.relative_margin(time) if time else None
    cells = [
        Cell(source),
        figure_cell(metrics, main_name) if main_name not in _EXTRA_COLUMNS else Cell(),
        Cell(numbers.spread(margin), margin, SHARE) if margin is not None else Cell(),
        statistic(time, "median") if time and "mean" in time else Cell(),
        statistic(time, "stdev") if margin is None else Cell(),
        statistic(time, "p99"),
        *(figure_cell(metrics, extra, column.unit) for extra, column in _EXTRA_COLUMNS.items()),
        change(main["ratio"], main["interval"]) if main else Cell(),
    ]
    label = row_name(run, name, row)
    if stand_in and main and main["ratio"]:
        label += f" against {stand_in}"
    return with_row_status(Line(label, cells, *_row_judgement(run, row)), row, _note_texts(row) + _explanation(row))


def _row_judgement(run: RunRecord, row: Row) -> tuple[str, Tone]:
    """Return the words for the main metric's verdict and for any change in memory, with the most urgent tone."""
    metrics = row["metrics"]
    changed = [name for name in MEMORY_METRICS if name in metrics and metrics[name]["verdict"] in ("worse", "better")]
    judgements = [metric_verdict_words(name, metrics.get(name), run.is_test) for name in [main_metric(row), *changed]]
    words = dict.fromkeys(word for word, _ in judgements if word)
    return ", ".join(words), min((tone for _, tone in judgements), key=TONES.index)


def row_name(run: RunRecord, name: str, row: Row) -> str:
    """Return a row's label: its case's `name`, its variant, or both."""
    if run.has_one_case and ("knobs" in row or row["variant"] != NO_VARIANT):
        return row["variant"]
    if row["variant"] == NO_VARIANT or run.is_two_sided:
        return name
    return f"{name} {row['variant']}"
