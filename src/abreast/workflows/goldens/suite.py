"""The goldens of a suite's benchmarks, whose work runs in worker processes."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from abreast.engine.crew import Failed, OutOfTime, Progress
from abreast.engine.processes import ProcessCrew
from abreast.engine.sides.draft import Code, Request
from abreast.results.goldens.manifest import Owner
from abreast.results.outputs import Tolerance
from abreast.results.row import Row, new_row
from abreast.results.run import Interrupted, Run
from abreast.worker.errors import Skip, UsageError
from abreast.worker.protocol import CaseInfo, Listing, Replay, Replayed
from abreast.workflows.goldens import keeper
from abreast.workflows.goldens.keeper import Subject, Verdict
from abreast.workflows.journal import DEFAULT_TIMEOUT, Observer
from abreast.workflows.run import Paths
from abreast.workflows.session import Session


def record_goldens(
    path: Paths = None,
    *,
    reason: str | None = None,
    new_inputs: bool = False,
    finite_differences: bool = True,
    python: str | Path | None = None,
    progress: Observer | None = None,
    **settings: Any,
) -> Run:
    """Record a golden for each benchmark that lacks one. One that differs is replaced only with a `reason`."""
    with opened(path, python, progress, settings) as goldens:

        def record(subject: Subject) -> Verdict:
            return keeper.record(
                goldens.folder, subject._replace(checks_slopes=finite_differences), reason, new_inputs, "--reason"
            )

        run = goldens.each(record)
        if any(row.get("golden") == "replaced" for row in run.rows):
            goldens.folder.sweep()
        return run


def check_goldens(
    path: Paths = None, *, python: str | Path | None = None, progress: Observer | None = None, **settings: Any
) -> Run:
    """Run each benchmark on its golden's inputs, and compare the results."""
    with opened(path, python, progress, settings) as goldens:
        return goldens.each(lambda subject: keeper.check(goldens.folder, subject))


def golden_id(case: CaseInfo) -> str:
    """The same on every device."""
    return (
        re.sub(r"(?<=[\[,])device=[^,\]]*,?", "", case.id).replace(",]", "]").removesuffix("[]")
        if "device" in case.params
        else case.id
    )


def row_of(golden: str, verdict: Verdict, **fields: Any) -> Row:
    is_fault = verdict.state in ("differs", "missing", "refused")
    outputs = {"matches": "match", "unchanged": "match", "differs": "differ"}.get(verdict.state, "unchecked")
    told = {"outputs_reason": verdict.text} if is_fault else {"notes": [verdict.text] * bool(verdict.text)}
    return new_row(
        golden,
        {},
        **{"case": golden.partition("::")[2] or golden} | fields,
        golden=verdict.state,
        outputs=outputs,
        **told,
    )


@contextlib.contextmanager
def opened(
    path: Paths, python: str | Path | None, progress: Observer | None, settings: Mapping[str, Any]
) -> Iterator[Goldens]:
    session = Session("golden", {**settings, "path": path, "smoke": True}, progress)
    root = session.place.root
    suite = session.suite_in(root)
    suite.files = [file for file in suite.files if file.form == "abreast"]
    if not suite.files:
        raise UsageError("Goldens are for functions marked @abreast.benchmark. In tests, use the `golden` fixture.")
    interpreter = session.place.interpreter(python)
    with session.open() as preparer:
        sides = session.sides(preparer, [Request("the working tree", Code(root), interpreter)], suite, root)
        crews = [session.crew(sides, suite) for _ in range(2)]
        device = session.settings.device
        session.settings = session.settings._replace(device=None)  # work without that parameter is moved there
        [listing] = session.discover(crews[0], sides)
        yield Goldens(session, crews, listing, {file.label: Path(file.path) for file in suite.files}, device)


class Goldens:
    def __init__(
        self, session: Session, crews: list[ProcessCrew], listing: Listing, files: dict[str, Path], device: str | None
    ) -> None:
        self.session, self.crew, self.listing, self.files = session, crews[0], listing, files
        self.folder = keeper.open_folder(session.place.home, session.settings)
        self._second, self._device = crews[1], device

    def owner(self, case: CaseInfo) -> Owner:
        """A case that `--set` has made lives as long as its benchmark."""
        file, home = self.files[case.file], self.session.place.home
        name = golden_id(case).partition("::")[2]
        is_set = self.session.settings.set.keys() & case.params.keys()
        place = file.relative_to(home).as_posix() if file.is_relative_to(home) else case.file
        return Owner("benchmark", place, name.partition("[")[0] if is_set else name)

    def _subject(self, case: CaseInfo) -> Subject:
        timeout = case.timeout or self.session.settings.timeout or DEFAULT_TIMEOUT
        device = None if "device" in case.params else self._device

        def player(crew: ProcessCrew) -> keeper.Player:
            def play(request: Replay) -> Replayed:
                crew.start([0], self.files)
                return crew.ask(0, request._replace(id=case.id, device=device), timeout)  # type: ignore[no-any-return]

            return play

        return Subject(
            golden_id(case), self.owner(case), player(self.crew), Tolerance(case.rtol, case.atol), player(self._second)
        )

    def each(self, act: Callable[[Subject], Verdict]) -> Run:
        journal, cases = self.session.recorder, [case for case in self.listing.cases if case.has_golden]
        rows = [new_row(file, {}, status=why.status, reason=why.reason) for file, why in self.listing.failures.items()]
        try:
            for done, case in enumerate(cases):
                journal.observe(Progress(case.name, done, len(cases), None, "goldens"))
                about: dict[str, Any] = {"case": case.name, "params": case.params}
                try:
                    rows.append(row_of(case.id, act(self._subject(case)), **about))
                except Failed as failed:
                    rows.append(
                        new_row(case.id, {}, status=failed.failure.status, reason=failed.failure.reason, **about)
                    )
                except (Skip, UsageError) as error:
                    status = "skipped" if isinstance(error, Skip) else "failed"
                    rows.append(new_row(case.id, {}, status=status, reason=str(error), **about))
        except OutOfTime:
            return journal.save("out of time", rows=rows)
        except KeyboardInterrupt:
            raise Interrupted(journal.save("interrupted", rows=rows)) from None
        return journal.save("complete", rows=rows)
