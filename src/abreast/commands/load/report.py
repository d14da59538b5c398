"""The report of a load test: a table for each input and output length, with the heaviest load first."""

from collections import Counter
from collections.abc import Iterator

from abreast.commands.load.charts import load_charts
from abreast.commands.load.details import Capacity
from abreast.commands.load.labels import blocks, lengths, level, load
from abreast.commands.load.points import configurations, lacks_users, lost_requests
from abreast.reporting import cases, sentences
from abreast.reporting.layout import Group, Report, base_report, by_group, with_scores
from abreast.reporting.numbers import count
from abreast.reporting.tables import THIN, Cell, Column, Line, Table, change, statistic
from abreast.results.metrics import spec_of
from abreast.results.row import Row
from abreast.results.run import RunRecord

_COLUMNS = (
    ("ttft", "mean", Column("Mean TTFT", "ms")),
    ("tpot", "mean", Column("Mean TPOT", "ms")),
    ("total_throughput", None, Column("Total Throughput", "tok/s", 1)),
    ("output_throughput", None, Column("Output Throughput", "tok/s")),
    ("ttft", "median", Column("Median TTFT", "ms", 5)),
    ("ttft", "p99", Column("P99 TTFT", "ms", 2)),
    ("tpot", "median", Column("Median TPOT", "ms", 5)),
    ("tpot", "p99", Column("P99 TPOT", "ms", 2)),
    ("first_answer", "mean", Column("Mean First Answer", "ms", 3)),
    ("itl", "p99", Column("P99 Chunk Gap", "ms", 7)),
    ("e2e", "median", Column("Median E2E", "ms", 8)),
    ("e2e", "p99", Column("P99 E2E", "ms", 8)),
    ("user_throughput", None, Column("Per User", "tok/s", 4)),
    ("gpu_throughput", None, Column("Total per GPU", "tok/s", 3)),
    ("goodput", None, Column("Goodput", "req/s", 1)),
    ("request_throughput", None, Column("Requests", "req/s", 6)),
    ("achieved_concurrency", None, Column("Achieved Concurrency", "", 9)),
    ("input_tokens", None, Column("Actual Input", "tokens", 9)),
    ("output_tokens", None, Column("Actual Output", "tokens", 9)),
    ("completed", None, Column("Completed", "", 9)),
    ("failed", None, Column("Failed")),
)


def report(run: RunRecord, found_capacities: list[Capacity]) -> Report:
    groups, found = _changes(run), sentences.counts(run)
    said = base_report(run, "Load test", cases.PAIR_COLUMNS, groups)
    served = ", ".join(dict.fromkeys(str(side["model"]) for side in run.sides if "model" in side))
    subject = " → ".join(side["label"] for side in run.sides) if run.side_by_side else served
    capacities = [*(_capacity(run, own) for own in found_capacities), *_brackets(run, found_capacities)]
    lead = " ".join(capacities) or _busiest(run.rows)
    closing = sentences.closing(run, lead, [(found["failed"], "failed point")])
    if found["slo"] and not capacities:
        closing += f" {count(found['slo'], 'point misses', 'points miss')} the SLO."
    if len(run.sides) > 1 and not run.side_by_side:
        said.caveats.append("The servers ran one after another, not side by side.")
    if any("p99" in metric.get("thin", ()) for row in run.rows for metric in row["metrics"].values()):
        said.notes.append(f"{THIN} marks a p99 of fewer than 100 requests, which is little more than their maximum.")
    every = _tables(run, found_capacities) + by_group(cases.PAIR_COLUMNS, groups, "metric") or said.tables
    said = said._replace(
        title=subject or run.metadata.get("model") or said.title, closing=closing.strip(), charts=load_charts
    )
    return with_scores(said._replace(environment=_environment(run) or said.environment, tables=every, whole=every))


def _environment(run: RunRecord) -> str:
    if not run.sides or "url" not in run.sides[0]:
        return ""
    about = [sentences.told([str(side.get(fact, "")) for side in run.sides]) for fact in ("software", "endpoint")]
    about += [run.sides[0]["url"]] * (len(run.sides) == 1)
    return ", ".join([*filter(None, about), *(f"{name}: {fact}" for name, fact in run.metadata.items())])


def _is_of(row: Row, found: Capacity) -> bool:
    return row["variant"] == found["variant"] and row["id"].startswith(f"{found['block'][:-1]},")


def _where(run: RunRecord, row: Row) -> str:
    return lengths(row) + (f" on {row['variant']}" if len(run.sides) > 1 else "")


def _brackets(run: RunRecord, capacities: list[Capacity]) -> Iterator[str]:
    """What is known from the searches that were cut short."""
    for rows in blocks(run).values():
        if rows[0].get("is_probe") and not any(_is_of(rows[0], found) for found in capacities):
            met = [row for row in rows if row["status"] == "ok" and not row["slo_misses"]]
            missed = [row for row in rows if row not in met and not row.get("client_bound")]
            known = [f"met at {load(row)}" for row in met[:1]] + [f"missed at {load(row)}" for row in missed[-1:]]
            so_far = f" The SLO was {' and '.join(known)}." if known else ""
            yield f"The capacity with {_where(run, rows[0])} is not known yet.{so_far}"


def _capacity(run: RunRecord, found: Capacity) -> str:
    rows = [row for row in run.rows if _is_of(row, found)]
    where = _where(run, rows[0])
    if not (best := next((row for row in rows if row["id"] == found["id"]), None)):
        return f"No load meets the SLO with {where}."
    speed = statistic(best["metrics"]["output_throughput"], None, "tok/s").text
    bound = "" if found["is_limit"] else "at least "
    return f"The capacity with {where} is {bound}{load(best)}, which gives {speed} output tokens/s."


def _busiest(rows: list[Row]) -> str:
    failed = sum(row["metrics"]["failed"]["value"] for row in rows if "failed" in row["metrics"])
    losses = f" {count(round(failed), 'request')} failed." if failed else ""
    clean = [
        row
        for row in rows
        if "output_throughput" in row["metrics"] and not lost_requests(row) and not row.get("slo_misses")
    ]
    if not clean:
        return losses
    best = max(clean, key=lambda row: (not lacks_users(row), row["metrics"]["output_throughput"]["value"]))
    speed = statistic(best["metrics"]["output_throughput"], None, "tok/s").text
    where = f"{'less than ' * lacks_users(best)}{load(best)} with {lengths(best)}"
    where += f" ({server})" if (server := configurations(rows)[rows.index(best)]) else ""
    which = " within the SLO" if any(row.get("slo_misses") for row in rows) else " without failures" * bool(failed)
    lead = f"The highest output throughput{which} is" if len(rows) > 1 else "Output:"
    return f"{lead} {speed} tokens/s, at {where}.{losses}"


def _tables(run: RunRecord, capacities: list[Capacity]) -> list[Table]:
    """They have the same columns, so that they line up."""
    grouped = blocks(run)
    repeats = any(count > 1 for rows in grouped.values() for count in Counter(map(level, rows)).values())
    concurrencies, rates = ({amount for row in run.rows if (amount := level(row)[n])} for n in (0, 1))
    subject = "Load" if concurrencies and rates else "Rate (req/s)" if rates else "Concurrency"
    known = {name for row in run.rows for name in row["metrics"]}
    has_means = {name for row in run.rows for name, metric in row["metrics"].items() if "mean" in metric}
    needed = {"ttft", "tpot"} - has_means | ({"e2e"} if "ttft" not in known else set())
    columns = [
        column._replace(rank=0) if key == "median" and name in needed else column for name, key, column in _COLUMNS
    ]
    found = {(capacity["variant"], capacity["id"]) for capacity in capacities}
    lines = [
        _line(row, subject, repeats, (row["variant"], row["id"]) in found) for rows in grouped.values() for row in rows
    ]
    whole = Table([*columns, Column("run", is_text=True)], lines, "", subject).trimmed()
    return whole.split({title: len(rows) for title, rows in grouped.items()})


def _line(row: Row, subject: str, repeats: bool, is_capacity: bool) -> Line:
    cells = [statistic(row["metrics"].get(name), key, column.unit or "requests") for name, key, column in _COLUMNS]
    number = None if subject == "Load" else max(level(row))
    name = load(row) if number is None else f"{number:g}"
    line = Line(name, [*cells, Cell(row.get("source", "") * repeats)], number=number)
    is_fault = not row.get("is_probe")
    if not is_capacity and (lost_requests(row) or row.get("slo_misses")):
        verdict = "FAILURES" if lost_requests(row) else "MISSED"
        line = line._replace(verdict=verdict if is_fault else verdict.lower(), tone="bad" if is_fault else "plain")
    elif is_capacity or row.get("client_bound"):
        line = line._replace(verdict="capacity" if is_capacity else "client", tone="good" if is_capacity else "unsure")
    return cases.amend(line, row, row["notes"])


def _changes(run: RunRecord) -> list[Group]:
    """One for each point at which servers took turns, with a line for each judged metric."""
    found = []
    for base, *others in run.comparisons() if run.side_by_side else ():
        for row in others:
            name = f"{lengths(row)}, {load(row)}" + (f", {row['variant']}" if len(others) > 1 else "")
            lines = [
                Line(
                    spec_of(key).label,
                    [statistic(base["metrics"][key]), statistic(metric), change(metric["ratio"], metric["interval"])],
                    *cases.judgement(key, metric, False),
                    parent=name,
                )
                for key, metric in row["metrics"].items()
                if metric["verdict"]
            ]
            found += [Group(name, [base, row], lines)] if lines else []
    return found
