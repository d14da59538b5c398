"""What a report says, in any format: findings first, unchanged cases folded, and a closing sentence."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from abreast.render import numbers, sentences
from abreast.results.metrics import MEMORY_FLOOR
from abreast.results.run import Metric, Row, Run, main_metric

Tone = Literal["plain", "bad", "good", "unsure"]
_ORDER: tuple[Tone, ...] = ("bad", "good", "unsure", "plain")
_WORDS = {"time": ("slower", "faster"), "peak_memory": ("more memory", "less memory"), "value": ("higher", "lower")}
_RATES = {"items_per_s": "items", "gflop_per_s": "GFLOP/s", "gb_per_s": "GB/s"}


class Line(NamedTuple):
    name: str
    cells: list[str]
    verdict: str
    tone: Tone
    details: list[str]


class Table(NamedTuple):
    headings: list[str]  # of the cells
    lines: list[Line]


class Report(NamedTuple):
    title: str
    environment: str
    table: Table
    folded: Table  # the unchanged cases
    folded_summary: str
    notes: list[str]
    closing: str
    tone: Tone


def report(run: Run) -> Report:
    groups: dict[str, list[Row]] = {}
    for row in run.rows:
        groups.setdefault(row["comparison"], []).append(row)
    shared_names = Counter(rows[-1]["case"] for rows in groups.values())
    names = {key: key if shared_names[rows[-1]["case"]] > 1 else rows[-1]["case"] for key, rows in groups.items()}
    pairs = run.kind == "ab" and len(run.sides) == 2
    if pairs:
        headings = [] if run.smoke else ["base", "head", "change"]
        lines = [list(_pair_lines(names[key], rows[0], rows[1], run.smoke)) for key, rows in groups.items()]
    else:
        rates = [name for name in _RATES if any(name in row["metrics"] for row in run.rows)]
        headings = [] if run.smoke else ["mean", "", "p99", "memory", *map(_RATES.__getitem__, rates), "change"]
        lines = [[_row_line(run, names[key], row, rates) for row in rows] for key, rows in groups.items()]

    shown, folded, folded_rows, skipped = [], [], [], []
    for rows, own in zip(groups.values(), lines, strict=True):
        if {row["status"] for row in rows} == {"skipped"}:
            skipped.append(rows[-1])
        elif (run.kind == "ab" or run.smoke) and all(line.tone == "plain" and not line.details for line in own):
            folded += own
            folded_rows.append(rows)
        else:
            shown.append(own)
    if run.kind == "ab":
        shown.sort(key=lambda own: min(_ORDER.index(line.tone) for line in own))
    tone: Tone = "bad" if run.exit_status else "plain"
    return Report(
        sentences.title(run),
        sentences.environment(run),
        _trimmed(headings, [line for own in shown for line in own]),
        _trimmed(headings, folded),
        sentences.unchanged(run, folded_rows),
        sentences.notes(run, skipped),
        sentences.closing(run, list(groups.values())),
        tone,
    )


def printable(text: str) -> str:
    """Control characters in a user's text would steer the terminal, or break a table's row."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", lambda match: ascii(match[0])[1:-1], text)


def _trimmed(headings: list[str], lines: list[Line]) -> Table:
    used = [place for place in range(len(headings)) if any(line.cells[place] for line in lines)]
    return Table([headings[p] for p in used], [line._replace(cells=[line.cells[p] for p in used]) for line in lines])


def _figure(metrics: dict[str, Metric], name: str) -> str:
    metric = metrics.get(name)
    if metric and name == "peak_memory" and metric["value"] < MEMORY_FLOOR:
        return f"<{MEMORY_FLOOR >> 20} MiB"
    return numbers.quantity(numbers.figure(metric), metric["unit"]) if metric else ""


def _judgement(name: str, metric: Metric | None, faults: bool) -> tuple[str, Tone]:
    """`faults`: whether being worse is a finding, or merely a result."""
    verdict = metric["verdict"] if metric else None
    if verdict == "worse":
        return _WORDS[name][0], "bad" if faults else "plain"
    if verdict == "better":
        return _WORDS[name][1], "good"
    return verdict or "", "unsure" if verdict == "inconclusive" else "plain"


def _amend(line: Line, row: Row, details: list[str]) -> Line:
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
    return [note.removesuffix(".") + speeds if "two modes" in note else note for note in row["notes"]]


def _pair_lines(name: str, base: Row, head: Row, smoke: bool) -> Iterator[Line]:
    def line(label: str, metric: str) -> Line:
        new = head["metrics"].get(metric)
        cells = [_figure(base["metrics"], metric), _figure(head["metrics"], metric), numbers.change(new) if new else ""]
        return Line(label, [] if smoke else cells, *_judgement(metric, new, True), [])

    main = line(name, main_metric(head if head["metrics"] else base))
    details = _notes(head) + [
        f"Base: {note}" for note in _notes(base) if not any(note[:20] == n[:20] for n in head["notes"])
    ]
    if base["status"] != "ok" and (base["status"], base["reason"]) != (head["status"], head["reason"]):
        new = (base["reason"] or "").startswith("New: ")
        details.insert(0, (base["reason"] or "").removeprefix("New: ") if new else f"Base: {base['reason']}")
        failed = base["status"] in ("failed", "timeout")
        main = main._replace(
            verdict="new" if new else "BASE FAILED" if failed else "head only", tone="bad" if failed else "unsure"
        )
    if base["outputs"] == "differ":
        details.append(f"Base: {base['outputs_reason']}")
    yield _amend(main, head, details)
    memory = head["metrics"].get("peak_memory")
    if memory and memory["verdict"] in ("worse", "better") and len(head["metrics"]) > 1:
        extra = line("  peak memory", "peak_memory")
        yield extra._replace(tone="unsure") if head["accepted"] and extra.tone == "bad" else extra


def _row_line(run: Run, name: str, row: Row, rates: list[str]) -> Line:
    metrics = row["metrics"]
    main_name = main_metric(row)
    main, time, memory = metrics.get(main_name), metrics.get("time"), metrics.get("peak_memory")
    cells = [
        _figure(metrics, main_name) if main_name != "peak_memory" else "",
        numbers.spread(time) if time else "",
        numbers.quantity(time["p99"], "s") if time else "",
        _figure(metrics, "peak_memory"),
        *(_figure(metrics, rate).removesuffix(f" {_RATES[rate]}") for rate in rates),
        numbers.change(main) if main else "",
    ]
    verdict, tone = _judgement(main_name, main, run.kind == "ab")
    if memory and memory is not main and memory["verdict"] in ("worse", "better"):
        word, memory_tone = _judgement("peak_memory", memory, run.kind == "ab")
        verdict, tone = f"{verdict}, {word}", min(tone, memory_tone, key=_ORDER.index)
    if row["variant"] != "default":
        name = row["variant"] if run.kind == "measure" else f"{name} {row['variant']}"
    return _amend(Line(name, [] if run.smoke else cells, verdict, tone, []), row, _notes(row))
