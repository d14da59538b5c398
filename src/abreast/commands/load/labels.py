"""How the points of a load test are named and grouped in its tables and charts."""

from abreast.commands.load.points import configurations
from abreast.results.row import Row
from abreast.results.run import RunRecord


def lengths(row: Row) -> str:
    sign = "≈" if row.get("estimated_lengths") else "="
    params = row["params"]
    more = (
        [f"{params['prefix_len']} shared"] if "prefix_len" in params else [params.get("trace") or params.get("prompts")]
    )
    return ", ".join(
        [f"ISL{sign}{params.get('input_len')}", f"OSL{sign}{params.get('output_len')}", *filter(None, more)]
    )


def load(row: Row) -> str:
    concurrency, rate = row["params"].get("concurrency"), row["params"].get("rate")
    parts = [concurrency and f"concurrency {concurrency}", rate and f"{rate:g} requests/s"]
    return " and ".join(filter(None, parts)) or "its load"


def level(row: Row) -> tuple[float, float]:
    return row["params"].get("concurrency") or 0, row["params"].get("rate") or 0


def blocks(run: RunRecord) -> dict[str, list[Row]]:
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
