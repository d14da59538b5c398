"""The rows of `abreast model`, which have been built and checked by the time that they come here."""

from collections.abc import Iterator
from functools import partial

from abreast.worker.api import Work
from abreast.worker.case_runner import Job
from abreast.worker.models import tasks
from abreast.worker.models.spec import PreparedRow
from abreast.worker.protocol import LoadSuite, SuiteFile, receive
from abreast.worker.suites.case import Case, Hold


def cases(file: SuiteFile, load: LoadSuite) -> Iterator[Case]:
    with open(file.path, "rb") as listed:
        return (Case(info, partial(_run, entry)) for info, entry in receive(listed))


def _run(entry: PreparedRow, hold: Hold) -> None:
    model, session = tasks.load(entry)
    work = Work(session.bind(model.inputs), items=entry.problem.batch_size, grad=False)
    restore = session.restore
    hold(Job(work, renew=(lambda: (restore(), work)[1]) if restore else None))
