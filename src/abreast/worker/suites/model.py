"""The rows of `abreast model`, as cases. An earlier worker has already built and checked them."""

from collections.abc import Iterator
from functools import partial

from abreast.worker.api import Work
from abreast.worker.backends import tasks
from abreast.worker.case_runner import Job
from abreast.worker.models.spec import PreparedRow
from abreast.worker.protocol import LoadSuite, SuiteFile, receive
from abreast.worker.suites.case import Case, MeasureJob


def cases(file: SuiteFile, request: LoadSuite) -> Iterator[Case]:
    with open(file.path, "rb") as pickled_rows:
        return (Case(info, partial(_run, row)) for info, row in receive(pickled_rows))


def _run(row: PreparedRow, measure: MeasureJob) -> None:
    model, session = tasks.load(row)
    work = Work(session.bind(model.inputs), items=row.case.batch_size, grad=False)
    restore = session.restore
    if not restore:
        measure(Job(work))
        return

    def repeat_setup() -> Work:
        restore()
        return work

    measure(Job(work, repeat_setup))
