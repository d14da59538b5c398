"""The tables of a load test: one for each input and output length, with the heaviest load first."""

from collections import Counter

from abreast.render import cases
from abreast.render.tables import Cell, Column, Line, Table, change, statistic
from abreast.results.points import configurations, lost_requests
from abreast.results.run import Row, Run

_COLUMNS = (
    ("ttft", "mean", Column("Mean TTFT", "ms")),
    ("tpot", "mean", Column("Mean TPOT", "ms")),
    ("total_throughput", None, Column("Total Throughput", "tok/s", 1)),
    ("output_throughput", None, Column("Output Throughput", "tok/s")),
    ("ttft", "median", Column("Median TTFT", "ms", 5)),
    ("ttft", "p99", Column("P99 TTFT", "ms", 2)),
    ("tpot", "median", Column("Median TPOT", "ms", 5)),
    ("tpot", "p99", Column("P99 TPOT", "ms", 2)),
    ("itl", "p99", Column("P99 ITL", "ms", 7)),
    ("e2e", "median", Column("Median E2E", "ms", 8)),
    ("e2e", "p99", Column("P99 E2E", "ms", 8)),
    ("user_throughput", None, Column("Per User", "tok/s", 4)),
    ("gpu_throughput", None, Column("Total per GPU", "tok/s", 3)),
    ("goodput", None, Column("Goodput", "req/s", 1)),
    ("request_throughput", None, Column("Requests", "req/s", 6)),
    ("completed", None, Column("Completed", "", 9)),
    ("failed", None, Column("Failed")),
)


def lengths(row: Row) -> str:
    sign = "≈" if row.get("estimated_lengths") else "="
    return f"ISL{sign}{row['params'].get('input_len')}, OSL{sign}{row['params'].get('output_len')}"


def load(row: Row) -> str:
    concurrency, rate = row["params"].get("concurrency"), row["params"].get("rate")
    parts = [concurrency and f"concurrency {concurrency}", rate and f"{rate:g} requests/s"]
    return " and ".join(filter(None, parts)) or "its load"


def level(row: Row) -> tuple[float, float]:
    return row["params"].get("concurrency") or 0, row["params"].get("rate") or 0


def blocks(run: Run) -> dict[str, list[Row]]:
    """The points of each sweep by its title, with the heaviest load first."""
    servers = configurations(run.rows)
    places = {server: place for place, server in enumerate(dict.fromkeys(servers))}

    def order(pair: tuple[Row, str]) -> tuple[object, ...]:
        row, server = pair
        sizes = [size if isinstance(size := row["params"].get(key), int) else 0 for key in ("input_len", "output_len")]
        return *sizes, places[server], *(-amount for amount in level(row))

    found: dict[str, list[Row]] = {}
    for row, server in sorted(zip(run.rows, servers, strict=True), key=order):
        found.setdefault(f"{lengths(row)}, {server}".removesuffix(", "), []).append(row)
    return found


def tables(run: Run) -> list[Table]:
    """They have the same columns, so that they line up."""
    grouped = blocks(run)
    repeats = any(count > 1 for rows in grouped.values() for count in Counter(map(level, rows)).values())
    concurrencies, rates = ({amount for row in run.rows if (amount := level(row)[n])} for n in (0, 1))
    subject = "Load" if concurrencies and rates else "Rate (req/s)" if rates else "Concurrency"
    has_means = {name for row in run.rows for name, metric in row["metrics"].items() if "mean" in metric}
    columns = [
        column._replace(rank=0) if key == "median" and name in ("ttft", "tpot") and name not in has_means else column
        for name, key, column in _COLUMNS
    ]
    lines = [_line(row, subject, repeats) for rows in grouped.values() for row in rows]
    whole = Table([*columns, Column("change"), Column("run", is_text=True)], lines, "", subject).trimmed()
    return whole.split({title: len(rows) for title, rows in grouped.items()})


def _line(row: Row, subject: str, repeats: bool) -> Line:
    metrics = row["metrics"]
    cells = [statistic(metrics.get(name), key, column.unit or "requests") for name, key, column in _COLUMNS]
    main = metrics.get("output_throughput")
    cells += [change(main["ratio"], main["interval"]) if main else Cell(), Cell(row.get("source", "") * repeats)]
    number = None if subject == "Load" else max(level(row))
    line = Line(load(row) if number is None else f"{number:g}", cells, number=number)
    if lost_requests(row):
        line = line._replace(tone="bad", verdict="FAILURES")
    return cases.amend(line, row, row["notes"])
