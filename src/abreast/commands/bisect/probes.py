"""Compares two revisions with the working tree's benchmarks, and logs each result so that a bisection can resume."""

import contextlib
import copy
import dataclasses
import logging
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from abreast.commands.ab.matching import match_cases
from abreast.commands.bisect.ranges import RevisionRange
from abreast.commands.shared.resume import ResumeLog
from abreast.commands.shared.session import SuiteSession
from abreast.common.digests import digest
from abreast.common.errors import BuildError, OutOfTime, UsageError
from abreast.common.names import CaseId
from abreast.common.redaction import sanitize
from abreast.engine import rows
from abreast.engine.calibration import Calibration
from abreast.engine.comparison import Comparison
from abreast.engine.engine import Budget, Engine
from abreast.environments.prepare import SidePreparer
from abreast.environments.suite import Suite
from abreast.results import store
from abreast.results.facts import short_revision
from abreast.results.row import Row
from abreast.results.sides import SideFacts

logger = logging.getLogger(__name__)


class RowPair(NamedTuple):
    """One case's rows in a comparison of two revisions."""

    base: Row
    head: Row


class _ProbeRequest(msgspec.Struct, frozen=True):
    old: str
    new: str
    case_ids: tuple[str, ...]  # empty for all the selected cases
    smoke: bool
    fixed_pairs: int  # of processes, where an estimate is enough; zero measures until there is a verdict


class _ProbeResult(msgspec.Struct):
    """A line of the resume log."""

    request: _ProbeRequest
    pairs: list[RowPair]
    end_sides: list[SideFacts]


class ProbeRunner:
    def __init__(self, session: SuiteSession, revision_range: RevisionRange, inputs: object) -> None:
        """Open the log of this bisection. `inputs` is what its results depend on, besides the suite and settings."""
        self._session = session
        self._range = revision_range
        root, home, _ = session.location
        self._suite = session.suite_in(root)
        self._calibrations: dict[str, Calibration] = {}
        self._start_seconds = math.inf  # the shortest time that starting the workers has taken
        self.end_sides: list[SideFacts] = []
        self.count = 0
        self.resumed_count = 0

        settings = session.settings._replace(max_time=None)  # A resumed run may be given more time.
        subject = digest(revision_range.revisions, inputs, _benchmark_code(self._suite, root), settings)
        self._log: ResumeLog[_ProbeResult] | None = None
        with self._going_on_without_log():
            file = store.make_folder(home, "bisections") / f"{subject}.jsonl"
            self._log = ResumeLog(file, _ProbeResult, steps="comparisons", subject=subject)
        # A search may repeat a request to get a second reading, so each earlier result is used only once.
        self._earlier: defaultdict[_ProbeRequest, deque[list[RowPair]]] = defaultdict(deque)
        earlier_results = self._log.earlier if self._log else []
        for result in earlier_results:
            self._earlier[result.request].append(result.pairs)
            self.end_sides = result.end_sides

    @contextlib.contextmanager
    def _going_on_without_log(self) -> Iterator[None]:
        """Give up the log if the block cannot write it, as in a read-only repository. Only resuming needs it."""
        try:
            yield
        except OSError as error:
            self._log = None
            text = f"The comparisons could not be kept for resuming: {error.strerror}."
            self._session.recorder.run.add_note("not-resumable", text)

    def remove_log(self) -> None:
        if self._log:
            with self._going_on_without_log():
                self._log.remove()

    def compare_ends(self) -> list[RowPair]:
        """Compare the good end with the bad end on every selected case."""
        revisions = self._range.revisions
        return self._probe(_ProbeRequest(revisions[0], revisions[-1], (), self._session.settings.smoke, 0))

    def compare(
        self, old: str, new: str, case_ids: Sequence[str], *, smoke: bool = False, fixed_pairs: int = 0
    ) -> dict[str, RowPair]:
        """Return the rows of these cases by id. There are none if a side cannot be built."""
        pairs = self._probe(_ProbeRequest(old, new, tuple(case_ids), smoke, fixed_pairs))
        return {pair.head["id"]: pair for pair in pairs}

    def _probe(self, request: _ProbeRequest) -> list[RowPair]:
        self.count += 1
        title = f"Comparison {self.count}: {short_revision(request.old)} → {short_revision(request.new)}"
        if earlier := self._earlier[request]:
            logger.info("%s is taken from the log of an earlier run.", title)
            self.resumed_count += 1
            return earlier.popleft()
        self._session.recorder.announce(f"{title} {request.case_ids[0]}" if len(request.case_ids) == 1 else title)
        comparisons = self._try_to_measure(request)
        pairs = [RowPair(*rows.rows(comparison, request.smoke, "No time was recorded.")) for comparison in comparisons]
        self.end_sides = self.end_sides or rows.merge_side_facts(self._session.recorder.run.sides, comparisons)
        if self._log:
            with self._going_on_without_log():
                self._log.add(_ProbeResult(request, pairs, self.end_sides))
        return pairs

    def _try_to_measure(self, request: _ProbeRequest) -> list[Comparison]:
        """Return the measured comparisons, or none if a revision between the ends cannot be built."""
        with self._session.open() as preparer:
            try:
                return self._measure(preparer, request)
            except (BuildError, UsageError) as error:
                if not request.case_ids:
                    raise
                logger.info(
                    "%s or %s cannot be built: %s", short_revision(request.old), short_revision(request.new), error
                )
                return []
            except OutOfTime:
                pass  # `open` would turn this into an error, but a bisection keeps what it has found.
        raise OutOfTime

    def _measure(self, preparer: SidePreparer, request: _ProbeRequest) -> list[Comparison]:
        session = self._session
        case_ids = set(request.case_ids)
        side_requests = [self._range.side_request(preparer, revision) for revision in (request.old, request.new)]
        sides = session.sides(preparer, side_requests, self._suite, session.location.root)
        pool = session.pool(sides, _suite_for(self._suite, case_ids) if case_ids else self._suite)
        started = pool.now()
        listings = pool.discover(older=(0, 1)) if case_ids else session.discover(pool, sides, older=(0, 1))
        self._start_seconds = min(self._start_seconds, pool.now() - started)

        comparisons = match_cases(session, listings, ["base", "head"], compares_revisions=True)
        if case_ids:
            comparisons = [comparison for comparison in comparisons if comparison.id in case_ids]
        for comparison in comparisons:
            comparison.only_needs_timing = bool(
                request.fixed_pairs
            )  # An estimate of time needs no check of the outputs.
            comparison.one_at_a_time = pool.one_at_a_time and len(comparison.running) > 1
            comparison.calibration = copy.deepcopy(self._calibrations.get(comparison.id, comparison.calibration))
        start_seconds = self._start_seconds if case_ids else 0.0
        budget = Budget(
            request.smoke, session.settings.max_pairs, fixed_pairs=request.fixed_pairs, start_seconds=start_seconds
        )
        Engine(comparisons, pool, budget, session.supervisor.scratch).measure(lambda _: None)

        # What a case's first comparison learns about its warm-up and slow calls serves all that follow.
        for comparison in comparisons:
            if comparison.has_had_long_visit and len(comparison.running) > 1:
                self._calibrations.setdefault(comparison.id, comparison.calibration)
        return comparisons


def _suite_for(suite: Suite, case_ids: set[str]) -> Suite:
    """Return the suite without the files that hold none of these cases, so that workers start faster."""
    labels = {CaseId.parse(case_id).file or case_id for case_id in case_ids}
    files = [file for file in suite.files if sanitize(file.label) in labels or file.suite_format == "command"]
    return dataclasses.replace(suite, files=files)


def _benchmark_code(suite: Suite, root: Path) -> list[bytes]:
    """Return the content of each file of benchmark code."""
    files = []
    for path in suite.code_in(root):
        files += [root / path, *sorted((root / path).rglob("*.py"))]
    return [file.read_bytes() for file in files if file.is_file()]
