"""Which rows of `abreast model` may be recommended."""

from collections.abc import Sequence

from abreast.results.row import Row
from abreast.results.verdicts import Winner, choose_winner

MIN_EXAMPLE_SAMPLES = 8
"""A smaller example is most likely there to give the shapes, and says little about accuracy."""


def has_telling_inputs(row: Row) -> bool:
    """Return whether the row was judged on inputs that can show a lossy row to be accurate enough."""
    runtime = row.get("runtime", {})
    if runtime.get("inputs") == "example":
        return runtime.get("samples", 0) >= MIN_EXAMPLE_SAMPLES
    return runtime.get("inputs") == "real"


def is_known_to_be_right(row: Row) -> bool:
    return row["outputs"] == "match" and (has_telling_inputs(row) or not row.get("lossy"))


def winner(rows: Sequence[Row]) -> Winner | None:
    return choose_winner([row for row in rows if is_known_to_be_right(row)])
