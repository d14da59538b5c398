"""The lines of a table of cases: one for a base and its head, or one for each variant."""

from collections.abc import Iterator, Sequence

from abreast.reporting import numbers
from abreast.reporting.tables import SHARE, TONES, Cell, Column, Line, Tone, change, statistic
from abreast.results.metrics import MEMORY_FLOOR, Direction, change_words, spec_of
from abreast.results.row import NO_VARIANT, Metric, Row, amount, main_metric, notes_of
from abreast.results.run import RunRecord
from abreast.results.statistics import Verdict

PAIR_COLUMNS = (Column("base"), Column("head"), Column("change"))
_MORE = {
    "peak_memory": Column("memory", rank=3),
    "device_memory": Column("device memory", rank=3),
    "cpu_time": Column("CPU time", rank=6),
    "build_time": Column("build", rank=5),
    "items_per_s": Column("items", rank=2),
    "gflop_per_s": Column("compute", "GFLOP/s", rank=1),
    "gb_per_s": Column("bandwidth", "GB/s", rank=2),
    "share_of_bound": Column("of bound", "%", rank=1),
}


def figure_cell(metrics: dict[str, Metric], name: str, in_unit: str = "") -> Cell:
    cell = statistic(metrics.get(name), None, in_unit)
    if name == "peak_memory" and cell.value is not None and cell.value < MEMORY_FLOOR:
        return Cell(f"<{MEMORY_FLOOR >> 20} MiB")
    return cell


def judgement(name: str, metric: Metric | None, faults: bool) -> tuple[str, Tone]:
    """Return the word and the tone for a metric's verdict. `faults` says whether being worse is a finding."""
    return verdict_words(name, metric["better"], metric["verdict"], faults) if metric else ("", "plain")


def verdict_words(name: str, direction: Direction, verdict: Verdict | None, faults: bool) -> tuple[str, Tone]:
    worse, better = change_words(name, direction)
    if verdict == "worse":
        return worse, "bad" if faults else "plain"
    if verdict == "better":
        return better, "good"
    return verdict or "", "unsure" if verdict == "inconclusive" else "plain"


def amend(line: Line, row: Row, details: list[str]) -> Line:
    """Add what outranks a row's timing: a failure, a wrong output, or an acceptance."""
    if row["status"] != "ok":
        word = {"failed": "FAILED", "timeout": "TIMED OUT"}.get(row["status"], row["status"])
        line = line._replace(verdict=word, tone="bad" if word.isupper() else "unsure")
        details = [row["reason"] or "", *details]
    if row["outputs"] == "differ":
        line = line._replace(verdict="OUTPUT DIFFERS", tone="bad") if row["status"] == "ok" else line
        details = [row["outputs_reason"] or "", *details]
    if row["accepted"] and row["status"] == "ok" and (row["verdict"] == "worse" or row["outputs"] == "differ"):
        line = line._replace(verdict=f"{line.verdict.lower()}, accepted", tone="unsure")
        details = [*details, f"Accepted: {row['accepted']}"]
    return line._replace(details=list(dict.fromkeys(filter(None, details))))


def _notes(row: Row) -> list[str]:
    modes = row["metrics"]["time"].get("modes") if "time" in row["metrics"] else None
    speeds = f" ({' and '.join(numbers.quantity(mode, 's') for mode in modes)})." if modes else "."
    return [text.removesuffix(".") + speeds if code == "two-modes" else text for code, text in notes_of(row)]


def _explanation(row: Row) -> list[str]:
    told: dict[str, list[str]] = {}
    for own in row.get("explanation", ()):
        was = f"from {numbers.quantity(own['base'], 's', 2)}" if own["base"] else "new"
        told.setdefault(own["kind"], []).append(f"{own['name']} +{numbers.quantity(own['more'], 's', 2)}, {was}")
    lines = [f"{kind.title()}s that grew: {'; '.join(parts)}." for kind, parts in told.items()]
    return lines or ["No function or operator stands out in its profile."] * ("explanation" in row)


def pair_lines(run: RunRecord, name: str, base: Row, head: Row) -> Iterator[Line]:
    """The main metric's, then one for each other metric that has something to say."""

    def line(label: str, metric: str) -> Line:
        new = head["metrics"].get(metric)
        cells = [figure_cell(row["metrics"], metric) for row in (base, head)]
        cells.append(change(new["ratio"], new["interval"]) if new else Cell())
        return Line(label, cells, *judgement(metric, new, True))

    first = main_metric(head if head["metrics"] else base)
    main = line(name, first)
    details = _notes(head) + [
        f"Base: {note}" for note in _notes(base) if not any(note[:20] == n[:20] for n in head["notes"])
    ]
    if base["status"] != "ok" and (base["status"], base["reason"]) != (head["status"], head["reason"]):
        new = base.get("is_new")
        details.insert(0, f"{'' if new else 'Base: '}{base['reason']}")
        failed = base["status"] in ("failed", "timeout") and run.is_test and run.side_by_side
        main = main._replace(
            verdict="new" if new else "BASE FAILED" if failed else "head only", tone="bad" if failed else "unsure"
        )
    details += _explanation(head)
    if base["outputs"] == "differ":
        details.append(f"Base: {base['outputs_reason']}")
    main = amend(main, head, details)
    failed_before = run.is_measured_apart and {base["status"], head["status"]} <= {"failed", "timeout"}
    yield main._replace(verdict="failed in both", tone="unsure") if failed_before else main
    for other, metric in head["metrics"].items():
        is_told = other in ("ttft", "tpot") or (other == "failed" and amount(base, other) + amount(head, other))
        if other in ("peak_memory", "device_memory") and metric["verdict"] == "inconclusive" and metric["interval"]:
            growth = amount(head, other) - amount(base, other)
            is_told = metric["interval"][0] > 1 + head["threshold"] and growth > MEMORY_FLOOR
        if other != first and (metric["verdict"] in ("worse", "better") or is_told):
            extra = line(f"  {spec_of(other).label}", other)._replace(parent=name)
            yield extra._replace(tone="unsure") if head["accepted"] and extra.tone == "bad" else extra


def row_columns(run: RunRecord) -> list[Column]:
    """A figure that is not a mean is headed as what it is."""
    mains = [metric for row in run.rows if (metric := row["metrics"].get(main_metric(row)))]
    heading = "mean" if all("mean" in metric for metric in mains if metric["unit"] == "s") else "result"
    statistics = [Column("±"), Column("median", rank=7), Column("stdev", rank=4), Column("p99", rank=4)]
    return [Column("run", is_text=True), Column(heading), *statistics, *_MORE.values(), Column("change")]


def row_line(run: RunRecord, name: str, row: Row, source: str, stand_in: str | None) -> Line:
    """`stand_in` is the variant that became the baseline when the first did not run."""
    metrics = row["metrics"]
    main_name = main_metric(row)
    main, time, memory = metrics.get(main_name), metrics.get("time"), metrics.get("peak_memory")
    margin = numbers.relative_margin(time) if time else None
    cells: Sequence[Cell] = [
        Cell(source),
        figure_cell(metrics, main_name) if main_name not in _MORE else Cell(),
        Cell(numbers.spread(margin), margin, SHARE) if margin is not None else Cell(),
        statistic(time, "median") if time and "mean" in time else Cell(),
        statistic(time, "stdev") if margin is None else Cell(),
        statistic(time, "p99"),
        *(figure_cell(metrics, more, column.unit) for more, column in _MORE.items()),
        change(main["ratio"], main["interval"]) if main else Cell(),
    ]
    verdict, tone = judgement(main_name, main, run.is_test)
    if memory and memory is not main and memory["verdict"] in ("worse", "better"):
        word, memory_tone = judgement("peak_memory", memory, run.is_test)
        verdict, tone = f"{verdict}, {word}", min(tone, memory_tone, key=TONES.index)
    against = f" against {stand_in}" if stand_in and main and main["ratio"] else ""
    return amend(Line(row_name(run, name, row) + against, cells, verdict, tone), row, _notes(row) + _explanation(row))


def row_name(run: RunRecord, name: str, row: Row) -> str:
    if run.has_one_case and ("knobs" in row or row["variant"] != NO_VARIANT):
        return row["variant"]
    if row["variant"] == NO_VARIANT or run.is_pair:
        return name
    return f"{name} {row['variant']}"
