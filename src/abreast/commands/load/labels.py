"""How the points of a load test are named and grouped in its tables and charts."""

from abreast.commands.load.points import server_labels
from abreast.reporting.numbers import count
from abreast.results.row import Row
from abreast.results.run import RunRecord

_COUNTED_PARAMS = {"turns": "turn", "batch_size": "text", "images": "image"}


def lengths_label(row: Row) -> str:
    """Return a point's input and output sequence lengths, such as `ISL=1024, OSL=128`."""
    sign = "≈" if row.get("estimated_lengths") else "="
    params = row["params"]
    parts = [f"ISL{sign}{params.get('input_len')}"]
    if params.get("output_len") != 0:  # Embeddings have no reply.
        parts.append(f"OSL{sign}{params.get('output_len')}")
    parts += [count(params[name], noun) for name, noun in _COUNTED_PARAMS.items() if isinstance(params.get(name), int)]
    if "image_size" in params:
        parts.append(str(params["image_size"]))
    if "prefix_len" in params:
        parts.append(f"{params['prefix_len']} shared")
    elif file_name := params.get("trace") or params.get("prompts"):
        parts.append(file_name)
    return ", ".join(parts)


def load_label(row: Row) -> str:
    concurrency, rate = concurrency_and_rate(row)
    parts = []
    if concurrency:
        parts.append(f"concurrency {concurrency}")
    if rate:
        parts.append(f"{rate:g} requests/s")
    return " and ".join(parts) or "its load"


def point_label(block_title: str, row: Row) -> str:
    """Return a name that tells a point from every other in its report."""
    return ", ".join(filter(None, [block_title, load_label(row), row.get("source")]))


def concurrency_and_rate(row: Row) -> tuple[float, float]:
    """Return both parts of a point's load, with zero for one that it does not have."""
    return row["params"].get("concurrency") or 0, row["params"].get("rate") or 0


def blocks(run: RunRecord) -> dict[str, list[Row]]:
    """Return the points of each server and pair of lengths, by their title, with the heaviest load first."""
    servers = server_labels(run.rows)
    server_order = {server: index for index, server in enumerate(dict.fromkeys(servers))}

    def sort_key(pair: tuple[Row, str]) -> tuple[float, ...]:
        row, server = pair
        concurrency, rate = concurrency_and_rate(row)
        return _length(row, "input_len"), _length(row, "output_len"), server_order[server], -concurrency, -rate

    by_title: dict[str, list[Row]] = {}
    for row, server in sorted(zip(run.rows, servers, strict=True), key=sort_key):
        title = f"{lengths_label(row)}, {server}" if server else lengths_label(row)
        by_title.setdefault(title, []).append(row)
    return by_title


def _length(row: Row, name: str) -> int:
    """Return one of a point's lengths, or zero if another tool's file does not have it."""
    length = row["params"].get(name)
    return length if isinstance(length, int) else 0
