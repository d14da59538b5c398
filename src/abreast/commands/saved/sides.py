"""Turns a saved run, or a folder of repeated runs, into one side of `abreast compare`."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from abreast.commands.load.points import server_labels
from abreast.commands.load.result import LoadRun
from abreast.commands.shared.run import Run
from abreast.common.errors import UsageError
from abreast.common.notes import Note
from abreast.results.facts import HARDWARE, facts
from abreast.results.row import Row, Samples

CONFOUNDING_FACTS = (*HARDWARE, "Measured by", "model", "tensor_parallel_size", "data_parallel_size")
"""A difference in one of these facts can explain any change of speed, so the code cannot be blamed for it."""

_SAME_IN_REPEATS = ("Commit", *CONFOUNDING_FACTS, "backend", "benchmark_backend", "machine", "environment")


class SavedSide:
    """The cases of a saved run by id. Each case has one row for every time that it was run."""

    def __init__(self, label: str, run: Run, server_names: Iterator[str]) -> None:
        """Read the run. Each of its load points takes the next of `server_names`."""
        if run.smoke:
            raise UsageError(f"{label} is a --smoke run, which holds no timings to compare.")
        self.label = label
        self.notes = _notes(label, run)
        self.cases: dict[str, list[Row]] = {}
        self.samples: dict[str, Samples] = {}  # of each case's first repeat that has any
        parts = run.parts()
        part_facts = [facts(part, part.sides[-1] if part.sides else {}) for part in parts]
        self.facts = _merged_facts(part_facts)
        self.metadata_names = {name for part in parts for name in part.metadata}

        first_source: dict[str, tuple[str, dict[str, str]]] = {}
        for part, current_facts in zip(parts, part_facts, strict=True):
            samples = {(columns["id"], columns["variant"]): columns for columns in part.samples}
            for case_id, row in _rows_by_id(part, server_names).items():
                first_label, first_facts = first_source.setdefault(case_id, (part.label, current_facts))
                if differing := [name for name in _SAME_IN_REPEATS if first_facts.get(name) != current_facts.get(name)]:
                    raise UsageError(
                        f"{first_label} and {part.label} both hold {case_id}, but differ in {differing[0]}, so they "
                        f"are not repeats of one run. Give one file, or a folder of repeats, in place of {label}."
                    )
                self.cases.setdefault(case_id, []).append(row)
                if columns := samples.get((row["id"], row["variant"])):
                    self.samples.setdefault(case_id, columns)


def read_sides(labels: Sequence[str], runs: Sequence[Run]) -> list[SavedSide]:
    """Return a side for each run. If one has several servers, the id of every load point also names its server."""
    load_points = [[row for part in run.parts() if isinstance(part, LoadRun) for row in part.rows] for run in runs]
    server_names: Iterator[str] = itertools.repeat("")
    if any(any(server_labels(rows)) for rows in load_points):
        server_names = iter(server_labels([row for rows in load_points for row in rows]))
    return [SavedSide(label, run, server_names) for label, run in zip(labels, runs, strict=True)]


def select_cases(sides: Sequence[SavedSide], select: Sequence[str]) -> None:
    """Keep only the cases whose id contains one of the texts of `-k`, if there are any."""
    if not select:
        return
    for text in select:
        if not any(text in case_id for side in sides for case_id in side.cases):
            raise UsageError(f"-k {text!r} selects no case.")
    for side in sides:
        side.cases = {case_id: rows for case_id, rows in side.cases.items() if any(text in case_id for text in select)}


def _notes(label: str, run: Run) -> list[Note]:
    notes = []
    if run.ending != "complete":
        notes.append(Note("incomplete-run", f"{label} is not a whole run: it was {run.ending}."))
    if run.tool != "abreast" or run.sources:  # A single abreast run has shown its notes in its own report.
        notes += run.coded_notes()
    return notes


def _merged_facts(part_facts: Sequence[dict[str, str]]) -> dict[str, str]:
    """Return each fact with all the values that the parts have for it, and the earliest start."""
    values: dict[str, set[str]] = {}
    for facts_of_part in part_facts:
        for name, value in facts_of_part.items():
            values.setdefault(name, set()).add(value)
    return {name: min(texts) if name == "Started" else ", ".join(sorted(texts)) for name, texts in values.items()}


def _rows_by_id(run: Run, server_names: Iterator[str]) -> dict[str, Row]:
    """Return the rows to compare, which for a test are its head's. Rows that share an id also get their variant."""
    if isinstance(run, LoadRun):
        return {f"{row['id']} {next(server_names)}".strip(): row for row in run.rows}
    rows = [row for row in run.rows if not (run.is_test and row["variant"] == "base")]
    id_counts = Counter(row["id"] for row in rows)
    return {row["id"] if id_counts[row["id"]] == 1 else f"{row['id']} {row['variant']}": row for row in rows}
