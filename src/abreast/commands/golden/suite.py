"""Records or checks the goldens of a suite's benchmarks, whose work runs in worker processes."""

import contextlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from abreast.commands.golden.actions import GoldenCall
from abreast.commands.golden.outcome import GoldenOutcome, golden_row
from abreast.commands.golden.result import GoldenRun
from abreast.commands.golden.storage.folder import open_folder
from abreast.commands.golden.storage.manifest import Owner
from abreast.commands.shared.recorder import keeping_partial_results
from abreast.commands.shared.session import SuiteSession
from abreast.commands.shared.settings import DEFAULT_TIMEOUT
from abreast.common.errors import Skip, UsageError
from abreast.common.names import CaseId, without_params
from abreast.common.progress import Progress, ProgressCallback
from abreast.engine.pool import WorkerFailed
from abreast.engine.process_pool import ProcessPool
from abreast.environments.builder import SideRequest, SourceTree
from abreast.results.outputs import Tolerance
from abreast.results.row import Row, failed_row
from abreast.results.run import Ending
from abreast.worker.protocol import CallFunction, CaseInfo, CaseListing, Failure, Replay, ReplayResult

logger = logging.getLogger(__name__)

GoldenAction = Callable[[GoldenCall], GoldenOutcome]


def golden_id(case: CaseInfo) -> str:
    """Return the case's id without its `device` parameter, so that one golden serves every device."""
    case_id = case.unmasked_id or case.id
    if "device" not in case.params:
        return case_id
    without_device = re.sub(r"(?<=[\[,])device=[^,\]]*,?", "", case_id)
    return without_device.replace(",]", "]").removesuffix("[]")


@contextlib.contextmanager
def open_suite(
    settings: Mapping[str, Any], python: str | Path | None, progress: ProgressCallback | None
) -> Iterator[GoldenSuite]:
    """Build the working tree, list its benchmarks, and keep its workers available for the block."""
    session = SuiteSession(GoldenRun, {**settings, "smoke": True}, progress)
    root = session.location.root
    suite = session.suite_in(root)
    suite.files = [file for file in suite.files if file.suite_format == "abreast"]
    if not suite.files:
        raise UsageError("Goldens are for functions marked @abreast.benchmark. In tests, use the `golden` fixture.")
    side = SideRequest("the working tree", SourceTree(root), session.location.interpreter(python))
    with session.open() as preparer:
        sides = session.sides(preparer, [side], suite, root)
        pool = session.pool(sides, suite)
        second_pool = session.pool(sides, suite)
        # Other commands require a `device` parameter. Here, work without one is moved to the device.
        device = session.settings.device
        session.settings = session.settings._replace(device=None)
        [listing] = session.discover(pool, sides)
        files = {file.label: Path(file.path) for file in suite.files}
        yield GoldenSuite(session, pool, second_pool, listing, files, device)


class GoldenSuite:
    """A suite's benchmarks, and the workers that run them."""

    def __init__(
        self,
        session: SuiteSession[GoldenRun],
        pool: ProcessPool,
        second_pool: ProcessPool,
        listing: CaseListing,
        files: dict[str, Path],
        device: str | None,
    ) -> None:
        self.folder = open_folder(session.location.project_dir, session.settings)
        self.cases = [case for case in listing.cases if case.has_golden]
        self.import_failures = listing.failures  # by file label
        self.files = files  # by label
        self._session = session
        self._pool = pool
        self._second_pool = second_pool  # It shows whether another process gives the same results.
        self._device = device

    def run(self, action: GoldenAction) -> GoldenRun:
        """Apply the action to each case, and return the saved run."""
        recorder = self._session.recorder
        rows = [failed_row(label, failure) for label, failure in self.import_failures.items()]

        def save(ending: Ending) -> GoldenRun:
            return recorder.save(ending, rows=rows)

        with keeping_partial_results(save) as attempt:
            for done, case in enumerate(self.cases):
                recorder.report_progress(Progress(case.name, done, len(self.cases), None, "goldens"))
                rows.append(self._run_case(case, action))
        return save(attempt.ending)

    def owner(self, case: CaseInfo) -> Owner:
        """Return what the case's golden belongs to."""
        name = CaseId.parse(golden_id(case)).name
        if self._session.settings.set.keys() & case.params.keys():
            name = without_params(name)  # A listing lacks cases made by `--set`, so the benchmark owns them.
        file, home = self.files[case.file], self._session.location.project_dir
        return Owner("benchmark", file.relative_to(home).as_posix() if file.is_relative_to(home) else case.file, name)

    def call_in_worker(self, function: str) -> Any:
        """Return the result of `module:name` in a worker that has imported the benchmarks."""
        return self._ask(self._pool, CallFunction(function, None), DEFAULT_TIMEOUT)

    def _run_case(self, case: CaseInfo, action: GoldenAction) -> Row:
        try:
            outcome = action(self._subject(case))
        except WorkerFailed as error:
            failure = error.failure
        except Skip as error:
            failure = Failure("skipped", str(error), "skipped")
        except UsageError as error:  # The golden is damaged.
            failure = Failure("failed", str(error))
        else:
            logger.info("%s: %s. %s", case.id, outcome.state, outcome.text)
            return golden_row(case.id, outcome, case=case.name, params=case.params)
        logger.info("%s: %s. %s", case.id, failure.status, failure.reason)
        return failed_row(case.id, failure, case=case.name, params=case.params)

    def _subject(self, case: CaseInfo) -> GoldenCall:
        return GoldenCall(
            golden_id(case),
            self.owner(case),
            partial(self._replay, self._pool, case),
            Tolerance(case.rtol, case.atol),
            partial(self._replay, self._second_pool, case),
        )

    def _replay(self, pool: ProcessPool, case: CaseInfo, request: Replay) -> ReplayResult:
        timeout = case.timeout or self._session.settings.timeout or DEFAULT_TIMEOUT
        device = None if "device" in case.params else self._device
        result: ReplayResult = self._ask(pool, request._replace(id=case.id, device=device), timeout)
        return result

    def _ask(self, pool: ProcessPool, request: Replay | CallFunction, timeout: float) -> Any:
        pool.start([0], self.files)  # This replaces a worker that an earlier case has crashed.
        return pool.ask(0, request, timeout)
