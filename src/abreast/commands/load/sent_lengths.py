"""Names the points of a file of prompts by the lengths of the requests that were counted.

A sweep plans its points under the mean lengths of the whole file, but may send only the start of it.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from abreast.commands.load.details import Capacity
from abreast.commands.load.plan import LoadLevel
from abreast.commands.load.points import point_name
from abreast.results.row import Row, metric_value

_ASKED_METRICS = {"input_len": "asked_input_tokens", "output_len": "asked_output_tokens"}
_TOLERANCE = 0.05  # A length that is this close keeps its name, so that the ids of repeated runs match.


def with_sent_lengths(rows: Sequence[Row], capacities: Sequence[Capacity]) -> tuple[list[Row], list[Capacity]]:
    """Return copies in which each block is named by the mean lengths over all of its points."""
    blocks: dict[str, list[Row]] = {}
    for row in rows:
        if "prompts" in row["params"]:
            blocks.setdefault(_block_name(row["params"]), []).append(row)
    new_names: dict[str, str] = {}  # of blocks and of points
    new_params: dict[str, dict[str, Any]] = {}
    for block, members in blocks.items():
        lengths = _sent_lengths(members)
        new_names[block] = _block_name(members[0]["params"] | lengths)
        for row in members:
            new_params[row["id"]] = row["params"] | lengths
            new_names[row["id"]] = point_name(new_params[row["id"]])

    def renamed(name: str) -> str:
        return new_names.get(name, name)

    new_rows = [row.copy() for row in rows]
    for row in new_rows:
        row["params"] = new_params.get(row["id"], row["params"])
        for key in ("id", "case", "comparison"):
            row[key] = renamed(row[key])
    new_capacities = [capacity.copy() for capacity in capacities]
    for capacity in new_capacities:
        capacity["block"] = renamed(capacity["block"])
        capacity["id"] = capacity["id"] and renamed(capacity["id"])
    return new_rows, new_capacities


def _block_name(params: dict[str, Any]) -> str:
    return point_name({name: value for name, value in params.items() if name not in LoadLevel._fields})


def _sent_lengths(rows: Sequence[Row]) -> dict[str, int]:
    """Return those of a block's mean lengths that differ from the planned ones."""
    weights = [metric_value(row, "completed") for row in rows]
    if not any(weights):
        return {}
    means = {key: fmean([metric_value(row, name) for row in rows], weights) for key, name in _ASKED_METRICS.items()}
    planned = rows[0]["params"]
    return {key: round(mean) for key, mean in means.items() if not math.isclose(mean, planned[key], rel_tol=_TOLERANCE)}
