"""The goldens of a suite's benchmarks, whose work runs in worker processes."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from abreast.commands.golden import actions
from abreast.commands.golden.actions import GoldenOutcome, Subject
from abreast.commands.golden.result import GoldenRun
from abreast.commands.golden.storage.manifest import Owner
from abreast.commands.shared.run import Interrupted
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import DEFAULT_TIMEOUT, Paths
from abreast.common.errors import OutOfTime, Skip, UsageError
from abreast.common.progress import Progress, ProgressCallback
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.environments.builder import SideRequest, SourceTree
from abreast.results.outputs import Tolerance
from abreast.results.row import Row, add_note, new_row
from abreast.worker.protocol import CaseInfo, CaseListing, Replay, ReplayResult


def record_goldens(
    path: Paths = None,
    *,
    reason: str | None = None,
    new_inputs: bool = False,
    finite_differences: bool = True,
    python: str | Path | None = None,
    progress: ProgressCallback | None = None,
    **settings: Any,
) -> GoldenRun:
    """Record a golden for each benchmark that lacks one. One that differs is replaced only with a `reason`."""
    with opened(path, python, progress, settings) as goldens:

        def record(subject: Subject) -> GoldenOutcome:
            return actions.record(
                goldens.folder, subject._replace(checks_gradients=finite_differences), reason, new_inputs, "--reason"
            )

        run = goldens.each(record)
        if any(row.get("golden") == "replaced" for row in run.rows):
            goldens.folder.sweep()
        return run


def check_goldens(
    path: Paths = None, *, python: str | Path | None = None, progress: ProgressCallback | None = None, **settings: Any
) -> GoldenRun:
    """Run each benchmark on its golden's inputs, and compare the results."""
    with opened(path, python, progress, settings) as goldens:
        return goldens.each(lambda subject: actions.check(goldens.folder, subject))


def golden_id(case: CaseInfo) -> str:
    """The same on every device."""
    return (
        re.sub(r"(?<=[\[,])device=[^,\]]*,?", "", case.id).replace(",]", "]").removesuffix("[]")
        if "device" in case.params
        else case.id
    )


def row_of(golden: str, verdict: GoldenOutcome, **fields: Any) -> Row:
    is_fault = verdict.state in ("differs", "missing", "refused")
    outputs = {"matches": "match", "unchanged": "match", "differs": "differ"}.get(verdict.state, "unchecked")
    row = new_row(
        golden,
        {},
        golden=verdict.state,
        outputs=outputs,
        outputs_reason=verdict.text if is_fault else None,
        **{"case": golden.partition("::")[2] or golden, **fields},
    )
    if verdict.text and not is_fault:
        add_note(row, f"golden-{verdict.state}", verdict.text)
    return row


@contextlib.contextmanager
def opened(
    path: Paths, python: str | Path | None, progress: ProgressCallback | None, settings: Mapping[str, Any]
) -> Iterator[Goldens]:
    session = SuiteSession(GoldenRun, {**settings, "path": path, "smoke": True}, progress)
    root = session.location.root
    suite = session.suite_in(root)
    suite.files = [file for file in suite.files if file.form == "abreast"]
    if not suite.files:
        raise UsageError("Goldens are for functions marked @abreast.benchmark. In tests, use the `golden` fixture.")
    interpreter = session.location.interpreter(python)
    with session.open() as preparer:
        sides = session.sides(preparer, [SideRequest("the working tree", SourceTree(root), interpreter)], suite, root)
        pools = [session.pool(sides, suite) for _ in range(2)]
        device = session.settings.device
        session.settings = session.settings._replace(device=None)  # work without that parameter is moved there
        [listing] = session.discover(pools[0], sides)
        yield Goldens(session, pools, listing, {file.label: Path(file.path) for file in suite.files}, device)


class Goldens:
    def __init__(
        self,
        session: SuiteSession[GoldenRun],
        pools: list[ProcessPool],
        listing: CaseListing,
        files: dict[str, Path],
        device: str | None,
    ) -> None:
        self.session, self.pool, self.listing, self.files = session, pools[0], listing, files
        self.folder = actions.open_folder(session.location.home, session.settings)
        self._second, self._device = pools[1], device

    def owner(self, case: CaseInfo) -> Owner:
        """A case that `--set` has made lives as long as its benchmark."""
        file, home = self.files[case.file], self.session.location.home
        name = golden_id(case).partition("::")[2]
        is_set = self.session.settings.set.keys() & case.params.keys()
        place = file.relative_to(home).as_posix() if file.is_relative_to(home) else case.file
        return Owner("benchmark", place, name.partition("[")[0] if is_set else name)

    def _subject(self, case: CaseInfo) -> Subject:
        timeout = case.timeout or self.session.settings.timeout or DEFAULT_TIMEOUT
        device = None if "device" in case.params else self._device

        def player(pool: ProcessPool) -> actions.Player:
            def play(request: Replay) -> ReplayResult:
                pool.start([0], self.files)
                return pool.ask(0, request._replace(id=case.id, device=device), timeout)  # type: ignore[no-any-return]

            return play

        return Subject(
            golden_id(case), self.owner(case), player(self.pool), Tolerance(case.rtol, case.atol), player(self._second)
        )

    def each(self, act: Callable[[Subject], GoldenOutcome]) -> GoldenRun:
        recorder, cases = self.session.recorder, [case for case in self.listing.cases if case.has_golden]
        rows = [new_row(file, {}, status=why.status, reason=why.reason) for file, why in self.listing.failures.items()]
        try:
            for done, case in enumerate(cases):
                recorder.observe(Progress(case.name, done, len(cases), None, "goldens"))
                about: dict[str, Any] = {"case": case.name, "params": case.params}
                try:
                    rows.append(row_of(case.id, act(self._subject(case)), **about))
                except WorkerFailed as failed:
                    rows.append(
                        new_row(case.id, {}, status=failed.failure.status, reason=failed.failure.reason, **about)
                    )
                except (Skip, UsageError) as error:
                    status = "skipped" if isinstance(error, Skip) else "failed"
                    rows.append(new_row(case.id, {}, status=status, reason=str(error), **about))
        except OutOfTime:
            return recorder.save("out of time", rows=rows)
        except KeyboardInterrupt:
            raise Interrupted(recorder.save("interrupted", rows=rows)) from None
        return recorder.save("complete", rows=rows)
