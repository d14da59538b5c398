"""Which module tells of each kind of run."""

from collections.abc import Callable

from abreast.render import culprits, goldens, history, machine, models, points, suites, tuning
from abreast.render.report import Report
from abreast.results.combination import sections
from abreast.results.run import Run

_TELLERS: dict[str, Callable[[Run], Report]] = {
    "bisect": culprits.report,
    "history": history.report,
    "load": points.report,
    "machine": machine.report,
    "model": models.report,
    "tune": tuning.report,
    "golden coverage": goldens.coverage,
    **dict.fromkeys(("golden", "golden diff", "golden prune"), goldens.report),
}


def reports(run: Run) -> list[Report]:
    """One, unless runs of several kinds were combined."""
    every = [_TELLERS.get(section.kind, suites.report)(section) for section in sections(run)]
    told = {note for said in every for note in said.run.notes}
    every[-1].notes.extend(note for note in run.notes if note not in told)
    return every
